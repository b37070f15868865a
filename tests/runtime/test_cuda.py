"""The GPU's executor. Each test runs on the CPU, and on a GPU too if there is one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from msgspec import structs
from onnx import helper

import offramp
from offramp.cascade import Cascade
from offramp.devices.choosing import Device
from offramp.devices.cuda import executor as executor_module
from offramp.devices.cuda.availability import find_obstacle
from offramp.devices.cuda.executor import BufferExecutor, buckets_for
from offramp.devices.cuda.memory import Batch, Buffer, Memory
from offramp.devices.cuda.one_node import INT64, UINT8, one_node
from offramp.devices.executors import CpuExecutor, run_every_stage
from offramp.devices.sessions import open_session
from offramp.format.folder import stage_path
from offramp.images.decoding import batched
from offramp.images.reading import read_image
from offramp_export import export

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
    graph = helper.make_graph([node], "Gather", [source, rows], [output])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    written = one_node("Gather", {"source": UINT8, "rows": INT64}, UINT8)
    assert written == model.SerializeToString()


@pytest.mark.parametrize(
    ("size", "buckets"),
    [(1, [1]), (3, [1, 2, 3]), (64, [1, 8, 16, 32, 64]), (100, [1, 13, 25, 50, 100])],
)
def test_buckets(size, buckets):
    assert buckets_for(size) == buckets


@pytest.mark.parametrize(("dtype", "width"), [(np.uint8, 3), (np.float16, 4), (np.float32, 5)])
def test_rows_are_gathered_from_several_batches(device, dtype, width):
    first, second = np.arange(8 * width).reshape(2, 4, width).astype(dtype)
    a, b = Batch(first), Batch(second)
    buffer = Buffer(Memory(device), [8, width], dtype)
    buffer.fill([(a, 3), (a, 1), (b, 0), (b, 2), (a, 0)])
    expected = [first[3], first[1], second[0], second[2], first[0]]
    np.testing.assert_array_equal(buffer.read(5), expected)


def test_a_batch_outlives_the_buffer_it_lay_in(device):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    buffer = Buffer(Memory(device), [4, 4], np.float32)
    batch = Batch(values)
    buffer.fill([(batch, 0), (batch, 1)])
    buffer.fill([(batch, 2), (batch, 0)])  # from the buffer into itself
    np.testing.assert_array_equal(buffer.read(2), values[[2, 0]])
    buffer.write(-values)
    buffer.fill([(batch, 0), (batch, 1), (batch, 2)])
    np.testing.assert_array_equal(buffer.read(3), values)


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


def test_a_stage_that_cannot_be_captured_runs_without_a_graph(model, images, monkeypatch, caplog):
    paths = paths_of(model)

    def open_on_cpu(graph, device, batch, capture):
        if capture and graph == paths[1]:
            raise RuntimeError("This session cannot use the graph capture feature")
        return open_session(graph, CPU, batch=batch)

    monkeypatch.setattr(executor_module, "open_session", open_on_cpu)
    monkeypatch.setattr(executor_module, "Memory", lambda device: Memory(CPU))
    monkeypatch.setattr(executor_module.log, "handlers", [caplog.handler])
    monkeypatch.setattr(executor_module.log, "propagate", False)
    executor = BufferExecutor(paths, replace(CPU, kind="cuda"), [1, 2])

    for chain in executor.chains.values():
        assert [stage.captured for stage in chain] == [True, False, True]
    assert caplog.text.count("Stage 2 runs without a CUDA graph") == 1
    expected = [output.scores for output in model.every_stage(images[:2])]
    assert_close(scores_of(executor, model, images[:2]), expected, CPU)


def test_stages_are_captured_on_a_gpu_only(executor, device):
    """ONNX Runtime refuses to capture a stage if any of it computes on the CPU."""
    captured = {stage.captured for chain in executor.chains.values() for stage in chain}
    assert captured == {device.kind == "cuda"}


@needs_gpu
def test_a_model_predicts_on_the_gpu_as_on_the_cpu(half_model, images):
    on_gpu = offramp.load(half_model.folder, device="cuda").predict_many(images)
    pairs = zip(on_gpu, half_model.predict_many(images), strict=True)
    assert np.mean([a.label == b.label for a, b in pairs]) > 0.9
