"""The GPU's executor. Each test runs on the CPU, and on a GPU too if there is one."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched

import numpy as np
import onnx
import pytest
from msgspec import structs
from onnx import helper

import offramp
import tiny
from offramp.cascade import Cascade
from offramp.devices.choosing import Device
from offramp.devices.cuda import executor as executor_module
from offramp.devices.cuda.availability import find_obstacle
from offramp.devices.cuda.executor import BoundStage, BufferExecutor, buckets_for
from offramp.devices.cuda.memory import Buffer, Memory, rows_of
from offramp.devices.cuda.small_graphs import INT64, UINT8, small_graph
from offramp.devices.cuda.uploads import start_upload
from offramp.devices.cuda.workers import gpu_workers
from offramp.devices.executors import CpuExecutor, run_every_stage
from offramp.devices.profiles import chain
from offramp.devices.sessions import open_session, operators_on_cpu
from offramp.errors import DeviceError, ModelError
from offramp.format.folder import stage_path
from offramp.images.reading import read_image
from offramp.model import load_for_one_job
from offramp_export import export
from offramp_export.write import folder as folder_module

CPU = Device("cpu", 1, 8)
needs_gpu = pytest.mark.skipif(find_obstacle() is not None, reason="needs CUDA")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return replace(CPU, kind=request.param)


@pytest.fixture(scope="module")
def half_model(tmp_path_factory, backbone_file, train, device):
    """FP16 stages that start, continue and restart, planned on `device` and opened on the CPU."""
    out = tmp_path_factory.mktemp("fp16") / "model"
    settings = {"exits": "stem@48,down@48,last", "preprocess": "inception", "alpha": 0.025}
    export(backbone_file, train, out, precision="fp16", device=device.kind, **settings)
    return offramp.load(out, device="cpu", threads=1)


@pytest.fixture(scope="module")
def executor(half_model, device):
    return BufferExecutor(paths_of(half_model), device, buckets_for(device.batch_size))


@pytest.fixture(scope="module")
def images(held_out_paths):
    return [read_image(path, (96, 96), "squash") for path in held_out_paths[::2]]


def paths_of(model):
    return [stage_path(model.folder, stage.stage) for stage in model.stages]


def scores_of(executor, model, images):
    """Stages × images × classes."""
    from_image = [stage.from_image for stage in model.stages]
    return np.array([output.scores for output in run_every_stage(executor, from_image, images)])


def assert_close(actual, expected, device):
    np.testing.assert_allclose(actual, expected, atol=2e-3 if device.kind == "cpu" else 3e-2)


def test_the_hand_written_graph_is_what_onnx_builds():
    source, rows, output = (
        helper.make_tensor_value_info(name, element_type, None)
        for name, element_type in [
            ("source", onnx.TensorProto.UINT8),
            ("rows", onnx.TensorProto.INT64),
            ("output", onnx.TensorProto.UINT8),
        ]
    )
    node = helper.make_node("Gather", ["source", "rows"], ["output"])
    graph = helper.make_graph([node], "offramp", [source, rows], [output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    nodes = [("Gather", ["source", "rows"], "output")]
    written = small_graph(nodes, {"source": UINT8, "rows": INT64}, UINT8)
    assert written == model.SerializeToString()


@pytest.mark.parametrize(
    ("size", "buckets"),
    [(1, [1]), (3, [1, 2, 3]), (64, [1, 8, 32, 64]), (100, [1, 13, 50, 100])],
)
def test_buckets(size, buckets):
    assert buckets_for(size) == buckets


@pytest.mark.parametrize(("dtype", "width"), [(np.uint8, 3), (np.float16, 4), (np.float32, 5)])
def test_rows_are_gathered_from_several_batches(device, dtype, width):
    first, second = np.arange(8 * width).reshape(2, 4, width).astype(dtype)
    a, b = rows_of(first, 4), rows_of(second, 4)
    buffer = Buffer(Memory(device), [8, width], dtype)
    buffer.fill([a[3], a[1], b[0], b[2], a[0]])
    expected = [first[3], first[1], second[0], second[2], first[0]]
    np.testing.assert_array_equal(buffer.read(5), expected)


def test_rows_outlive_the_buffer_they_lay_in(device):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    buffer = Buffer(Memory(device), [4, 4], np.float32)
    buffer.write(values)
    rows = buffer.lend(3)
    buffer.fill([rows[2], rows[0]])  # from the buffer into itself
    np.testing.assert_array_equal(buffer.read(2), values[[2, 0]])
    buffer.write(-values)
    buffer.fill(rows)
    np.testing.assert_array_equal(buffer.read(3), values)


def test_only_the_rows_that_are_held_are_moved_out(device):
    values = np.arange(32, dtype=np.float32).reshape(8, 4)
    buffer = Buffer(Memory(device), [8, 4], np.float32)
    buffer.write(values)
    survivors = buffer.lend(8)[2::3]
    buffer.write(-values)
    np.testing.assert_array_equal(survivors[0].batch.data.numpy(), values[[2, 5]])


def test_an_array_that_is_not_contiguous_arrives_whole(device):
    values = np.arange(24, dtype=np.float32).reshape(4, 3, 2).T
    buffer = Buffer(Memory(device), values.shape, np.float32)
    buffer.write(values)
    np.testing.assert_array_equal(buffer.read(2), values)
    buffer.fill(rows_of(-values, 2))
    np.testing.assert_array_equal(buffer.read(2), -values)


def test_uploads_of_any_size_keep_their_own_pixels(device, images):
    batches = [images[start : start + count] for start, count in enumerate([2, 8, 3, 20, 2, 8, 5])]
    uploads = [start_upload(batch, device.kind) for batch in batches]
    for upload, batch in zip([each.result() for each in uploads], batches, strict=True):
        np.testing.assert_array_equal(upload.numpy(), batch)


def test_images_with_any_strides_are_uploaded_whole(device):
    planes = np.arange(72, dtype=np.uint8).reshape(2, 3, 3, 4)
    images = [each.transpose(1, 2, 0) for each in planes]
    np.testing.assert_array_equal(start_upload(images, device.kind).result().numpy(), images)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8])
def test_every_bucket_gives_the_cpus_scores(executor, half_model, images, device, count):
    assert {stage.precision for stage in half_model.stages} == {"fp16"}
    expected = [output.scores for output in half_model.every_stage(images[:count])]
    assert_close(scores_of(executor, half_model, images[:count]), expected, device)


def test_image_a_then_b_then_a(executor, half_model, images):
    a, b, again = (scores_of(executor, half_model, [images[index]]) for index in (0, -1, 0))
    np.testing.assert_array_equal(a, again)
    assert not np.allclose(a, b, atol=0.05)


def test_a_lone_image_is_never_copied_on_the_device(executor, half_model, images, monkeypatch):
    monkeypatch.delattr(Memory, "gather")
    for image in images[:3]:
        assert scores_of(executor, half_model, [image]).shape == (3, 1, 3)


def test_eight_threads_get_their_own_answers(executor, half_model, images):
    def scores(group):
        return scores_of(executor, half_model, group)

    groups = [images[start : start + 1 + start % 3] for start in range(48)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(scores, groups))
    for group, result in zip(groups, together, strict=True):
        np.testing.assert_array_equal(result, scores(group))


def test_a_stream_is_regrouped_into_full_batches(executor, half_model, images, device, monkeypatch):
    expected = scores_of(CpuExecutor(paths_of(half_model), CPU), half_model, images)
    margins = np.diff(np.sort(expected)[..., -2:])[..., 0]
    stages = [
        structs.replace(stage, threshold=float(np.median(margin)))
        for stage, margin in zip(half_model.stages, margins, strict=True)
    ]
    sizes, run = [[], [], []], executor.run

    def counted(stage, rows, earlier):
        sizes[stage].append(len(rows))
        return run(stage, rows, earlier)

    monkeypatch.setattr(executor, "run", counted)
    batches = map(dict, batched(enumerate(images), 8))
    answers = list(Cascade(executor, stages, 8).run(batches))

    assert sorted(answer.ticket for answer in answers) == list(range(len(images)))
    assert {answer.stage for answer in answers} == {0, 1, 2}
    assert [set(each[:-1]) for each in sizes] == [{8}, {8}, {8}]
    for ticket, stage, scores, _ in answers:
        assert_close(scores, expected[stage, ticket], device)


def test_int8_stages_planned_for_the_cpu_run_in_buffers(model, images, device):
    scores = scores_of(BufferExecutor(paths_of(model), device, [4]), model, images[:3])
    for stage, own, output in zip(model.stages, scores, model.every_stage(images[:3]), strict=True):
        assert np.sqrt(np.mean((own - output.scores) ** 2)) < stage.known_tolerance / 3


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A device of kind "cuda" that is the CPU. Errors in the dict fail stages' captures."""
    refusals, opened = {}, {}

    def open_on_cpu(graph, device, batch, capture=False):
        stage = opened.setdefault(getattr(graph, "graph", graph), len(opened) + 1)
        if capture and stage in refusals:
            raise RuntimeError(refusals[stage])
        return open_session(graph, CPU, batch=batch)

    monkeypatch.setattr(executor_module, "open_session", open_on_cpu)
    monkeypatch.setattr(executor_module, "operators_on_cpu", lambda session: ["MaxPool"])
    monkeypatch.setattr(executor_module, "Memory", lambda device: Memory(CPU))
    monkeypatch.setattr(executor_module, "start_upload", lambda x, kind: start_upload(x, "cpu"))
    return refusals


def test_a_stage_that_cannot_be_captured_runs_without_a_graph(model, images, pretend_gpu, caplog):
    pretend_gpu[2] = "This session cannot use the graph capture feature"
    opened = offramp.Model(model.folder, Device("cuda", 1, 2))

    for stages in opened._executor.chains.values():
        assert [stage.captured for stage in stages] == [True, False, True]
    assert caplog.messages == [
        "Stage 2 runs without a CUDA graph, so slower: the CPU runs its MaxPool"
    ]
    expected = [output.scores for output in model.every_stage(images[:2])]
    assert_close([output.scores for output in opened.every_stage(images[:2])], expected, CPU)


@pytest.mark.parametrize(("load", "compiles"), [(offramp.load, True), (load_for_one_job, False)])
def test_kernels_are_compiled_only_for_a_model_that_stays_loaded(
    model, pretend_gpu, monkeypatch, load, compiles
):
    monkeypatch.setattr("offramp.devices.choosing.require_cuda", lambda: None)
    assert load(model.folder, "cuda", batch_size=2)._executor._device.compiles == compiles


def test_a_full_card_is_reported_as_that(model, pretend_gpu, caplog):
    pretend_gpu[2] = "bfc_arena.cc:376 Failed to allocate memory for requested buffer of size 9"
    with pytest.raises(DeviceError, match=r"out of memory\. Lower --batch-size"):
        offramp.Model(model.folder, Device("cuda", 1, 2))
    assert not caplog.messages


def test_an_allocation_in_a_capture_is_not_taken_for_a_full_card(model, pretend_gpu, monkeypatch):
    def allocate(stage):
        raise RuntimeError("Failed to allocate memory for requested buffer of size 9")

    monkeypatch.setattr(BoundStage, "capture", allocate)
    assert offramp.Model(model.folder, Device("cuda", 1, 2))._executor.slow_stages.keys() == {
        0,
        1,
        2,
    }


def test_a_failed_load_holds_no_session(model, pretend_gpu, monkeypatch):
    opened, pretend_gpu[3] = [], "out of memory"
    monkeypatch.setattr(BoundStage, "capture", lambda stage: opened.append(weakref.ref(stage)))
    with pytest.raises(DeviceError) as caught:
        offramp.Model(model.folder, Device("cuda", 1, 2))
    assert caught.value and [stage() for stage in opened] == [None, None]


def test_a_dropped_model_is_freed_before_the_next_opens(half_model, device):
    executor = BufferExecutor(paths_of(half_model), device, [1])
    stage = weakref.ref(executor.chains[1][0])
    gpu_workers().run(gc.collect)  # the thread has let go of its last piece of work
    del executor
    assert gpu_workers().open(stage) is None


def test_a_kernel_that_mixes_rows_stops_the_load(model, pretend_gpu, monkeypatch):
    run = BoundStage.run
    monkeypatch.setattr(
        BoundStage, "run", lambda self, rows, earlier: run(self, rows[::-1], earlier)
    )
    with pytest.raises(ModelError, match="in a batch of 2 "):
        offramp.Model(model.folder, Device("cuda", 1, 2))


def spoil_batches_of(size, monkeypatch):
    run = BoundStage.run

    def spoilt(self, rows, earlier):
        output = run(self, rows, earlier)
        return output._replace(scores=-output.scores) if len(rows) == size else output

    monkeypatch.setattr(BoundStage, "run", spoilt)


@pytest.mark.parametrize("bucket", [1, 2, 8, 16])
def test_a_wrong_kernel_in_any_bucket_stops_the_load(model, pretend_gpu, monkeypatch, bucket):
    spoil_batches_of(bucket, monkeypatch)
    with pytest.raises(ModelError, match=f"known input on cuda, in a batch of {bucket} "):
        offramp.Model(model.folder, Device("cuda", 1, 16))


def test_a_wrong_kernel_does_not_become_the_known_answer(
    backbone_file, train, tmp_path, pretend_gpu, monkeypatch
):
    write_model = folder_module.write_model

    def write_for_gpu(folder, plan):
        job = replace(plan.job, device=Device("cuda", 1, 1))
        return write_model(folder, replace(plan, job=job))

    monkeypatch.setattr("offramp_export.pipeline.write_model", write_for_gpu)
    spoil_batches_of(1, monkeypatch)
    with pytest.raises(ModelError, match="wrong answer for its known input on cuda"):
        export(backbone_file, train, tmp_path / "m", exits="last", preprocess="inception",
               precision="fp32", device="cpu")  # fmt: skip
    assert not (tmp_path / "m").exists()


def test_sessions_are_freed_on_the_devices_thread(half_model, device, images):
    executor = BufferExecutor(paths_of(half_model), device, [1, 2])
    activation = executor.run(0, executor.upload(images[:2]), []).activation
    stages = [stage for each in executor.chains.values() for stage in each]
    sessions = [stage._session for stage in stages]
    sessions += (session for session, _ in stages[0]._memory._gathers.values())
    count, threads, freed = len(sessions), [], threading.Semaphore(0)

    def note_thread():
        threads.append(threading.current_thread())
        freed.release()

    while sessions:
        weakref.finalize(sessions.pop(), note_thread)
    del executor, stages
    gc.collect()
    assert all(freed.acquire(timeout=30) for _ in range(count))
    assert set(threads) == {gpu_workers().run(threading.current_thread)}
    assert len(activation) == 2  # rows that outlive it keep no session


def test_no_upload_starts_while_a_graph_may_be_captured(device, images):
    workers = gpu_workers()
    for _ in range(4):  # or it might be waiting only for memory to join them in
        start_upload(images[:2], device.kind).result()

    def capture():
        upload = start_upload(images[:2], device.kind)
        with pytest.raises(TimeoutError):
            upload.result(timeout=0.2)
        return upload

    np.testing.assert_array_equal(workers.open(capture).result().numpy(), images[:2])
    assert workers.open(lambda: workers.open(lambda: "nested")) == "nested"


def test_two_batches_are_on_their_way_while_one_runs(executor, half_model, images, monkeypatch):
    calls, upload, run = [], executor.upload, executor.run
    monkeypatch.setattr(executor, "upload", lambda x: calls.append("upload") or upload(x))
    monkeypatch.setattr(executor, "run", lambda *x: calls.append("run") or run(*x))
    stages = [structs.replace(stage, threshold=-1.0) for stage in half_model.stages]
    list(Cascade(executor, stages, 8).run(map(dict, batched(enumerate(images[:32]), 8))))
    assert calls == ["upload", "upload", "upload", "run", "upload", "run", "run", "run"]


@pytest.mark.parametrize(("stage_count", "kept"), [(2, False), (3, True)])
def test_a_survivors_image_is_kept_only_for_a_later_lane(
    executor, half_model, images, monkeypatch, stage_count, kept
):
    uploaded, alive, upload, run = [], [], executor.upload, executor.run

    def watched(batch):
        rows = upload(batch)
        uploaded.append(weakref.ref(rows[0]))
        return rows

    def noting(stage, rows, earlier):
        alive.append((stage, uploaded[0]() is not None))
        return run(stage, rows, earlier)

    monkeypatch.setattr(executor, "upload", watched)
    monkeypatch.setattr(executor, "run", noting)
    stages = [structs.replace(x, threshold=np.inf) for x in half_model.stages[:stage_count]]
    batches = map(dict, batched(enumerate(images[:4]), 2))
    list(Cascade(executor, stages, 2).run(batches))
    assert alive[:2] == [(0, True), (1, kept)]


def test_a_lanes_cost_has_its_gathers_but_not_the_upload(half_model, device, monkeypatch):
    monkeypatch.setattr(
        "offramp.devices.profiles.open_executor",
        lambda graphs, device, always_full: BufferExecutor(graphs, device, [device.batch_size]),
    )
    steps, moved, gather = chain(paths_of(half_model)[:2], (96, 96), device), [], Memory.gather
    monkeypatch.delattr(BufferExecutor, "upload")
    monkeypatch.setattr(Memory, "gather", lambda *x: moved.append(len(x[2])) or gather(*x))
    assert len(list(steps())) == 2
    assert moved == [8, 8, 8]  # the images in; the activations out, and in again


@needs_gpu
def test_operators_that_cuda_lacks_are_named():
    net = tiny.Net()
    graph = net.model(net.op("Hardmax", net.conv("input", 3, 8))).SerializeToString()
    assert operators_on_cpu(open_session(graph, Device("cuda", 1, 1))) == ["Hardmax"]


def test_stages_are_captured_on_a_gpu_only(executor, device):
    """ONNX Runtime refuses to capture a stage if any of it computes on the CPU."""
    captured = {stage.captured for chain in executor.chains.values() for stage in chain}
    assert captured == {device.kind == "cuda"}


@needs_gpu
def test_a_model_predicts_on_the_gpu_as_on_the_cpu(half_model, images):
    on_gpu = offramp.load(half_model.folder, device="cuda").predict_many(images)
    pairs = zip(on_gpu, half_model.predict_many(images), strict=True)
    assert np.mean([a.label == b.label for a, b in pairs]) > 0.9
