import gc
import itertools
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image

import offramp
from offramp.cascade import Cascade
from offramp.devices.choosing import Device
from offramp.devices.executors import CpuExecutor, StageOutput
from offramp.devices.threads import usable_cpus
from offramp.errors import ImageError, ModelError, UsageError
from offramp.format.folder import read_folder
from offramp.format.stage_files import read_stage, write_stage
from offramp.images.reading import read_image


@pytest.fixture(scope="module")
def images(held_out_paths):
    return [read_image(path, None) for path in held_out_paths]


@pytest.fixture(scope="module")
def singly(model, images):
    return [model.predict(image) for image in images]


def same(got, expected):
    assert [(p.label, p.exit) for p in got] == [(p.label, p.exit) for p in expected]
    assert [p.probability for p in got] == pytest.approx(
        [p.probability for p in expected], abs=1e-4
    )


def restamp(path, **changes):
    graph, info = read_stage(path)
    write_stage(path, graph, replace(info, **changes))


def test_it_classifies_and_uses_every_exit(singly, held_out_paths):
    assert (
        np.mean([p.label == f.parent.name for p, f in zip(singly, held_out_paths, strict=True)])
        > 0.7
    )
    assert {prediction.exit for prediction in singly} == {1, 2, 3}


def test_every_form_of_image_gives_one_answer(model, held_out_paths, singly):
    path = held_out_paths[0]
    forms = [path, str(path), path.read_bytes(), Image.open(path)]
    assert [model.predict(form) for form in forms] == [singly[0]] * 4


def test_top_k_is_a_ranked_distribution(model, images):
    prediction = model.predict(images[0], top_k=10)
    labels, probabilities = zip(*prediction.top_k, strict=True)
    assert (labels[0], probabilities[0]) == (prediction.label, prediction.probability)
    assert sorted(labels) == list(model.classes)
    assert sorted(probabilities, reverse=True) == list(probabilities)
    assert sum(probabilities) == pytest.approx(1)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(1, 20), st.lists(st.integers(-1, 119), max_size=50))
def test_batches_equal_single_images_around_unreadable_ones(
    model_folder, images, singly, size, rows
):
    model = offramp.load(model_folder, "cpu", batch_size=size)
    got = list(model.predict_many(images[row] if row >= 0 else b"broken" for row in rows))
    assert [p.error is not None for p in got] == [row < 0 for row in rows]
    same([p for p in got if p.error is None], [singly[row] for row in rows if row >= 0])


def test_a_stream_may_be_endless_and_reuse_its_buffer(model, images, singly):
    def camera():
        frame = np.empty_like(images[0])
        for image in itertools.cycle(images):
            frame[:] = image
            yield frame

    same(list(itertools.islice(model.predict_many(camera()), 120)), singly)


def test_a_stream_of_only_bad_images_still_streams(model):
    first = next(model.predict_many(itertools.islice(itertools.repeat(b"broken"), 10**9)))
    assert first.label is None
    assert first.error


def test_one_bad_image_raises_and_one_path_is_not_a_stream(model):
    with pytest.raises(ImageError):
        model.predict(b"broken")
    with pytest.raises(UsageError, match="use predict"):
        next(model.predict_many("cell.png"))


def test_eight_threads_equal_one(model, images, singly):
    with ThreadPoolExecutor(8) as pool:
        same(list(pool.map(model.predict, images)), singly)
        for got in pool.map(lambda _: list(model.predict_many(images)), range(8)):
            same(got, singly)


class Scripted:
    """An image is the number of the stage at which it is confident."""

    def __init__(self, patience=1, score=0.0, uploads_ahead=0):
        self.patience, self.score, self.uploads_ahead = patience, score, uploads_ahead
        self.runs = []

    def upload(self, images):
        return images

    def run(self, stage, values, earlier):
        self.runs.append((stage, len(values)))
        confidence = np.where(np.equal(values, stage), 100.0, -100.0)
        return StageOutput(np.full((len(values), 2), self.score), confidence, values)


def test_the_batch_shrinks_and_answers_leave_at_once(model):
    executor = Scripted()
    answers = Cascade(executor, model.stages, 8).run([dict(enumerate([2, 0, 1, 0, 0, 1]))])
    assert next(answers)[:2] == (1, 0)
    assert executor.runs == [(0, 6)]
    assert [answer[:2] for answer in answers] == [(3, 0), (4, 0), (2, 1), (5, 1), (0, 2)]
    assert executor.runs == [(0, 6), (1, 3), (2, 1)]


def test_survivors_wait_for_a_full_batch_if_the_device_is_patient(model):
    executor = Scripted(patience=100)
    batches = [{4 * i + j: value for j, value in enumerate([0, 0, 0, 1])} for i in range(9)]
    assert len(list(Cascade(executor, model.stages, 4).run(batches))) == 36
    assert [size for stage, size in executor.runs if stage == 1] == [4, 4, 1]


@pytest.mark.parametrize(("blends", "run"), [(False, [2]), (True, [0, 1, 2])])
def test_closed_stages_run_only_if_a_later_one_needs_them(model, blends, run):
    executor = Scripted()
    stages = [replace(stage, threshold=None, blends=blends) for stage in model.stages]
    assert [answer.stage for answer in Cascade(executor, stages, 4).run([{0: 0}])] == [2]
    assert [stage for stage, _ in executor.runs] == run


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_a_non_finite_score_is_an_error(model, score):
    with pytest.raises(ModelError, match="finite"):
        list(Cascade(Scripted(score=score), model.stages, 4).run([{0: 0}]))


def test_metadata_is_standard_onnx(model):
    path = model.folder / "stage_1.onnx"
    onnx.checker.check_model(path)
    stage = onnx.load(path)
    entries = {entry.key: entry.value for entry in stage.metadata_props}
    assert float(entries["threshold"]) == model.stages[0].threshold
    assert (stage.ir_version, [(o.domain, o.version) for o in stage.opset_import]) == (
        8,
        [("", 18)],
    )


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_weights_of_many_pieces_are_read_and_hashed_whole(model, monkeypatch):
    monkeypatch.setattr("offramp.format.folder._PIECE_BYTES", 999)
    content = (model.folder / "weights.bin").read_bytes()
    assert len(content) > 999
    assert read_folder(model.folder).graphs[0].weights == content


def lower_the_threshold(path):
    stage = onnx.load(path, load_external_data=False)
    next(entry for entry in stage.metadata_props if entry.key == "threshold").value = "0"
    onnx.save(stage, path)


@pytest.mark.parametrize(
    ("name", "damage", "says"),
    [
        ("stage_3.onnx", Path.unlink, "missing"),
        ("weights.bin", Path.unlink, "missing"),
        ("stage_2.onnx", lambda path: path.write_bytes(path.read_bytes()[:900]), "cut short"),
        ("stage_2.onnx", lambda path: path.write_bytes(b""), "cut short"),
        ("weights.bin", lambda path: path.write_bytes(path.read_bytes()[:-1]), "cut short"),
        ("weights.bin", flip_a_byte, "altered"),
        ("stage_1.onnx", flip_a_byte, "altered"),
        ("stage_1.onnx", lower_the_threshold, "altered"),
        ("stage_2.onnx", lambda path: restamp(path, export_id="other"), "different exports"),
        ("stage_2.onnx", lambda path: restamp(path, stage=3), "holds stage 3"),
        ("stage_1.onnx", lambda path: restamp(path, format_version=99), "Upgrade"),
        ("stage_3.onnx", lambda path: restamp(path, known_scores=(3, 0, -3)), "wrong answer"),
    ],
)
def test_a_damaged_model_is_refused_by_name(model_copy, name, damage, says):
    damage(model_copy / name)
    with pytest.raises(ModelError, match=says) as error:
        offramp.load(model_copy)
    assert name in str(error.value)


def test_weights_are_never_read_from_outside_the_folder(model_copy):
    (model_copy.parent / "outside.bin").write_bytes((model_copy / "weights.bin").read_bytes())
    graph, info = read_stage(model_copy / "stage_1.onnx")
    stage = onnx.load_from_string(graph)
    for entry in (entry for tensor in stage.graph.initializer for entry in tensor.external_data):
        entry.value = "../outside.bin" if entry.key == "location" else entry.value
    write_stage(model_copy / "stage_1.onnx", stage.SerializeToString(), info)
    with pytest.raises(ModelError, match="cannot open"):
        offramp.load(model_copy)


def test_a_pickled_model_reopens(model, images, singly):
    assert pickle.loads(pickle.dumps(model)).predict(images[0]) == singly[0]


FORK = """
import gc, os, sys, offramp
model = offramp.load(sys.argv[1], "cpu", threads=2)
if os.fork() == 0:
    try:
        model.predict(sys.argv[2])
    except offramp.OfframpError as error:
        print(error)
    del model
    gc.collect()
    print(offramp.load(sys.argv[1], "cpu", threads=2).predict(sys.argv[2]).label)
    sys.exit()
sys.exit(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_it_says_why_not_and_loads_anew(model_folder, held_out_paths, singly):
    command = [sys.executable, "-c", FORK, model_folder, held_out_paths[0]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "Call offramp.load in each worker" in result.stdout
    assert result.stdout.split()[-1] == singly[0].label


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_flat_over_100_000_predictions(model_folder, images, singly):
    def resident():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    easy = [image for image, p in zip(images, singly, strict=True) if p.exit == 1]
    stream = offramp.load(model_folder, "cpu", threads=1).predict_many(
        itertools.cycle(images + easy * 10)
    )
    assert sum(p.label is not None for p in itertools.islice(stream, 5000)) == 5000
    before = resident()
    assert sum(p.label is not None for p in itertools.islice(stream, 95_000)) == 95_000
    assert resident() - before < 4e6


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"sys/fs/cgroup/cpu.max": "150000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "20000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "200",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
            },
            2,
        ),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100",
            },
            8,
        ),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": str(i % 4)
                for i in range(8)
            },
            4,
        ),
    ],
)
def test_threads_respect_affinity_and_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cpus(tmp_path) == expected


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_long_stream_keeps_its_order_and_its_model(model_copy, held_out_paths, is_replaced):
    from offramp_calibrate.recalibration import calibrate

    model = offramp.load(model_copy, "cpu", threads=2)
    sources = [*held_out_paths, *held_out_paths[:50], b"", *held_out_paths[50:]]
    expected = [(p.label, p.exit) for p in offramp.load(model_copy, "cpu", 1).predict_many(sources)]
    if is_replaced:
        assert calibrate(model_copy, alpha=0.5)[0].share > model.stages[0].share
    assert [(p.label, p.exit) for p in model.predict_many(sources)] == expected
    assert (model._for_long_stream is model) == is_replaced


def test_a_long_stream_goes_on_if_a_second_copy_cannot_open(model, held_out_paths, monkeypatch):
    loaded, sources = offramp.load(model.folder, "cpu", threads=2), held_out_paths * 2
    expected = [(p.label, p.exit) for p in map(loaded.predict, sources)]
    add = CpuExecutor.add

    def add_only_the_first(executor, graph):
        if executor._sessions:
            raise MemoryError
        add(executor, graph)

    monkeypatch.setattr(CpuExecutor, "add", add_only_the_first)
    assert [(p.label, p.exit) for p in loaded.predict_many(sources)] == expected
    assert loaded._for_long_stream is loaded


@pytest.mark.parametrize(
    ("threads", "images", "a_batch_each"),
    [(2, 8, False), (2, 9, True), (16, 9, False), (16, 121, True), (64, 129, True)],
)
def test_cores_take_a_batch_each_only_if_there_are_enough(model, threads, images, a_batch_each):
    lazy = offramp.Model(model.folder, Device("cpu", threads, 8), image_count=images)
    assert lazy._is_for_long_stream == a_batch_each


def test_a_model_for_one_job_checks_each_stage_before_it_answers(model, model_copy, held_out_paths):
    by_exit = {model.predict(path).exit: path for path in held_out_paths}
    restamp(model_copy / "stage_3.onnx", known_scores=(3, 0, -3))
    lazy = offramp.Model(model_copy, model.device, image_count=3)
    for exit in (1, 2):
        assert lazy.predict(by_exit[exit]) == model.predict(by_exit[exit])
    for _ in range(2):
        with pytest.raises(ModelError, match=r"stage_3\.onnx gives the wrong answer"):
            lazy.predict(by_exit[3])


def test_a_model_for_one_job_refuses_damaged_weights_at_once(model, model_copy):
    flip_a_byte(model_copy / "weights.bin")
    with pytest.raises(ModelError, match="altered"):
        offramp.Model(model_copy, model.device, image_count=1)


def test_a_model_for_a_long_job_gives_the_same_answers(model, held_out_paths):
    sources, device = held_out_paths * 2, Device("cpu", 2, 8)
    lazy = offramp.Model(model.folder, device, image_count=len(sources))
    expected = [(p.label, p.exit) for p in map(model.predict, sources)]
    assert [(p.label, p.exit) for p in lazy.predict_many(sources)] == expected
    assert "_for_long_stream" not in vars(lazy)  # it needed no second set of sessions


def test_a_loaded_model_does_not_depend_on_its_folder(model_copy, held_out_paths):
    """In another process, since a mapped file that shrinks ends it with SIGBUS."""
    program = """
import pathlib, sys, offramp
model, paths = offramp.load(sys.argv[1], "cpu"), sys.argv[2:] * 2
before = [each.label for each in map(model.predict, paths)]
for content in (b"\\xff" * 10**6, b""):
    for file in model.folder.iterdir():
        file.write_bytes(content)
    assert [each.label for each in model.predict_many(paths)] == before
"""
    subprocess.run([sys.executable, "-c", program, model_copy, *held_out_paths], check=True)


def test_a_folder_of_links_opens_packs_and_calibrates(cli, model, model_copy, held_out_paths):
    linked = model_copy.with_name("snapshot")
    linked.mkdir()
    for number, file in enumerate(list(model_copy.iterdir())):
        (linked / file.name).symlink_to(file.rename(model_copy / f"blob{number}"))
    assert offramp.load(linked, "cpu").predict(held_out_paths[0]) == model.predict(
        held_out_paths[0]
    )
    assert cli("pack", linked, "--out", linked.with_suffix(".onnx"))[0] == 0
    assert cli("calibrate", linked, "--alpha", 0.1)[0] == 0


def test_opencv_frames_have_a_keyword(model, held_out_paths):
    frame = np.asarray(Image.open(held_out_paths[0]))
    assert model.predict(frame[..., ::-1]) != model.predict(frame)
    assert model.predict(frame[..., ::-1], bgr=True) == model.predict(frame)
    assert list(model.predict_many([frame[..., ::-1]], bgr=True)) == [model.predict(frame)]


@pytest.mark.parametrize("shape", [(9, 9), (9, 9, 3), (3, 9, 9), None])
def test_one_frame_is_no_stream(model, shape):
    with pytest.raises(UsageError, match="use predict"):
        model.predict_many(np.zeros(shape, np.uint8) if shape else Image.new("RGB", (9, 9)))
    assert len(list(model.predict_many(np.zeros((2, 9, 9, 3), np.uint8)))) == 2


@pytest.mark.parametrize("forbidden", ["", "stage_1.onnx"])
def test_a_forbidden_model_is_not_reported_as_missing(model_copy, monkeypatch, forbidden):
    stat = os.stat

    def refuse(path, **options):  # chmod would not stop a test that runs as root
        if str(path) == str(model_copy / forbidden):
            raise PermissionError(13, "Permission denied", str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", refuse)
    with pytest.raises(PermissionError):
        offramp.load(model_copy, device="cpu")
