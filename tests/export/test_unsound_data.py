"""Data, disks and caches that are not as they should be."""

import errno
import logging
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tiny
from offramp.errors import DataError, DiskError
from offramp_calibrate.soundness import check_answers, check_classes
from offramp_export import export

QUICK = {"exits": "last", "precision": "fp32", "preprocess": "inception", "device": "cpu"}


@pytest.fixture
def data(tmp_path):
    return tiny.write_pictures(tmp_path / "data", each=10, seed=3)


@pytest.fixture
def run(backbone_file, data, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    return lambda out=tmp_path / "out", **options: export(
        backbone_file, data, out, **QUICK | options
    )[0]


def test_one_image_under_two_labels_is_named_and_left_out(run, data, caplog):
    Image.open(data / "vertical/3_000.bmp").save(data / "diagonal/twin.png")
    run()
    assert "twin.png (diagonal)" in caplog.text and "3_000.bmp (vertical)" in caplog.text
    assert "Classes: diagonal 10, horizontal 10, vertical 9." in caplog.messages


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([], "no readable images"),
        (["a", "a"], "only one class, 'a'"),
        (["a", "a", "b"], "labelled 'b'"),
        (["cat", "Cat", "cat ", "dog"] * 2, "'Cat', 'cat', 'cat ' are one name"),
        (["sea lion", "sea_lion"] * 2, "one name"),
    ],
)
def test_classes_that_cannot_be_meant_are_refused(labels, cause):
    check_classes(["a", "A", "A-", "007", "7"] * 2)
    with pytest.raises(DataError, match=cause):
        check_classes(labels)


@pytest.mark.parametrize(("name", "glob"), [("{}.png", "*.bmp"), ("{}_mask.bmp", "!*_mask.*")])
def test_masks_are_refused_until_left_out(run, data, caplog, name, glob):
    for number, path in enumerate(list(data.glob("*/*"))):
        mask = np.zeros((96, 96), np.uint8)
        mask[number : number + 20, 30:60] = 255
        Image.fromarray(mask).save(path.with_name(name.format(path.stem)))
    with pytest.raises(DataError, match=r"30 images look like masks.*--include"):
        run()
    run(include=glob)
    assert "30 images, 3 classes." in caplog.messages


def test_a_model_near_chance_is_warned_of_and_a_sure_guess_refused(caplog):
    labels = np.arange(2000) % 2
    guesses = np.arange(2000) // 2 % 2
    check_answers(labels, labels, "ab")
    assert not caplog.text
    check_answers(labels[:40], guesses[:40], "ab")
    assert "50.0%, near the 50.0% of guessing" in caplog.text
    with pytest.raises(DataError, match=r"guessing.*Nothing was saved"):
        check_answers(labels, guesses, "ab")


def test_a_class_that_is_almost_never_right_is_named(run, data, caplog):
    tiny.write_pictures(data, each=40, seed=4)
    random = np.random.default_rng(0)
    (data / "misc").mkdir()
    for number in range(9):
        picture = tiny.picture(tiny.CLASSES[number % 3], random)
        Image.fromarray(picture).save(data / f"misc/{number}.bmp")
    run()
    assert "The class 'misc' is almost never right" in caplog.text


@pytest.mark.parametrize("out", ["model", "models/first"])
def test_a_model_inside_the_data_is_no_class(run, data, out):
    (data / out).mkdir(parents=True)
    assert run(data / out).classes == run(data / out).classes == run().classes == tiny.CLASSES


def test_every_damaged_file_in_the_cache_is_made_again(run, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path / "cache"))
    clean = run(precision="int8").known_scores
    for damage in (lambda x: x[: len(x) // 2], lambda x: x[:-500] + bytes(min(500, len(x)))):
        files = list((tmp_path / "cache").glob("*.entry/*"))
        assert {file.suffix for file in files} == {".npy", ".onnx", ".txt"}
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        assert run(precision="int8").known_scores == pytest.approx(clean, abs=1e-3)


@pytest.mark.parametrize(
    ("room", "setting"), [(1000, "TMPDIR"), (300_000, "OFFRAMP_CACHE"), (10**6, "OFFRAMP_CACHE")]
)
def test_a_full_disk_is_named_with_its_setting(run, tmp_path, monkeypatch, room, setting):
    """These limits stop the folded backbone, the decoded pixels, and unpooled features."""
    monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path / "cache"))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(DiskError, match=f"Cannot write .*/.*set {setting}"):
            run(rule="cdl", exits="stem,last")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_read_only_cache_is_named_with_its_setting(run, tmp_path, monkeypatch):
    def refuse(path, *_):  # chmod would not stop a test that runs as root
        raise OSError(errno.EROFS, "Read-only file system", path)

    monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.raises(DiskError, match=r"cache: Read-only.*OFFRAMP_CACHE"):
        run()


def test_the_next_pack_sweeps_up_after_a_killed_one(cli, model_folder, tmp_path):
    program = (
        "import os, sys, offramp.files, offramp_export.packing as packing;"
        "offramp.files.flush_to_disk = lambda _: os._exit(9); packing.pack(*sys.argv[1:])"
    )
    killed = subprocess.run([sys.executable, "-c", program, model_folder, tmp_path / "a.onnx"])
    assert killed.returncode == 9 and len(list(tmp_path.iterdir())) == 1
    assert cli("pack", model_folder, "--out", tmp_path / "b.onnx")[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["b.onnx"]
