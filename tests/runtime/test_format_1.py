"""A model as the first release wrote it. It must keep opening, so it is never written again."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import offramp
from offramp.images.reading import read_image
from offramp_calibrate.recalibration import calibrate
from offramp_calibrate.record import Record
from offramp_export.packing import pack

STORED = Path(__file__).parent / "format_1"
ANSWERS = json.loads((STORED / "answers.json").read_text())


def test_it_gives_its_stored_answers():
    model = offramp.load(STORED / "model", "cpu")
    assert [answer["exit"] for answer in ANSWERS.values()] == [1, 2, 3]
    assert model.recipe.interpolation == "bicubic"  # and not the default of new models
    for name, answer in ANSWERS.items():
        assert model.predict(STORED / name).as_dict() == pytest.approx(answer, abs=0.02)


def test_it_packs_into_a_file_with_the_same_answers(tmp_path):
    model = offramp.load(STORED / "model", "cpu")
    pack(model.folder, tmp_path / "packed.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "packed.onnx")
    for name, answer in ANSWERS.items():
        image = model.recipe.read(STORED / name)[np.newaxis]
        (label,), _, (exit,) = session.run(None, {"image": image})
        assert (model.classes[label], exit) == (answer["label"], answer["exit"])


def test_inspect_says_that_it_has_no_bound(cli):
    assert "Bound on the loss: none is stored" in cli("inspect", STORED / "model")[1]


@pytest.mark.parametrize("alpha", [None, 0.03])
def test_it_calibrates_and_keeps_its_heads(tmp_path, alpha):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    first = calibrate(folder, alpha)[0]
    assert first.threshold is not None
    assert first.loss_bound <= first.alpha == (alpha or 0.06)
    images = [read_image(STORED / name, None) for name in ANSWERS]
    before, after = (offramp.load(x, "cpu").every_stage(images) for x in (STORED / "model", folder))
    for old, new in zip(before, after, strict=True):
        np.testing.assert_array_equal(old.scores, new.scores)


def test_it_calibrates_on_new_images(tmp_path, held_out):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    first = calibrate(folder, data=held_out)[0]
    record = Record.load(folder, first)
    assert 80 < record.evidence.newest.sum() <= 120
    assert first.loss_bound <= first.alpha
