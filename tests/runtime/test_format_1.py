"""A model as the first release wrote it. It must keep opening, so it is never written again."""

import json
import shutil
from pathlib import Path

import pytest

import offramp
from offramp_calibrate.recalibration import calibrate

STORED = Path(__file__).parent / "format_1"


@pytest.mark.parametrize("recalibrated", [False, True])
def test_it_gives_its_stored_answers(tmp_path, recalibrated):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    if recalibrated:
        calibrate(folder)
    model = offramp.load(folder, "cpu")
    answers = json.loads((STORED / "answers.json").read_text())
    assert [answer["exit"] for answer in answers.values()] == [1, 2, 3]
    for name, answer in answers.items():
        assert model.predict(STORED / name).as_dict() == pytest.approx(answer, abs=0.02)
