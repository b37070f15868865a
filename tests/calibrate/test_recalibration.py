import errno
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import offramp
import tiny
from offramp.errors import DataError, ModelError, UsageError
from offramp.format.folder import read_folder
from offramp_calibrate import publishing
from offramp_calibrate.recalibration import calibrate
from offramp_calibrate.record import Record


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def counted(folder):
    return len(Record.load(folder, read_folder(folder).stages[0]).evidence.labels)


def test_the_same_alpha_gives_the_same_thresholds(model_copy, model):
    assert [s.threshold for s in calibrate(model_copy)] == [s.threshold for s in model.stages]


def test_a_larger_alpha_lets_more_images_leave_early(model_copy, model, held_out_paths, cli):
    assert cli("calibrate", model_copy, "--alpha", 0.2)[0] == 0
    looser = offramp.load(model_copy)
    assert looser.stages[0].alpha == 0.2
    before, after = ([p.exit for p in m.predict_many(held_out_paths)] for m in (model, looser))
    assert after.count(1) > before.count(1)
    assert (model_copy / "weights.bin").read_bytes() == (model.folder / "weights.bin").read_bytes()


def test_new_images_count_once(model_copy, held_out, tmp_path):
    calibrate(model_copy, data=held_out)
    grown = counted(model_copy)
    assert 300 + 80 < grown <= 300 + 120
    calibrate(model_copy, unlabelled=tiny.write_pictures(tmp_path / "more", each=5, seed=7))
    assert grown + 5 < counted(model_copy) <= grown + 15


def test_too_few_new_images_are_kept_until_there_are_enough(model_copy, tmp_path, cli):
    def add(seed, each):
        data = tiny.write_pictures(tmp_path / str(seed), each=each, seed=seed)
        status, output, messages = cli("calibrate", model_copy, "--data", data)
        assert (status, "Bound on the loss" in output) == (0, True)
        return messages, Record.load(
            model_copy, read_folder(model_copy).stages[0]
        ).evidence.newest.sum()

    messages, first = add(5, each=15)
    assert re.search(r"cannot be shown for images like the new ones.* about \d+ more", messages)
    messages, both = add(6, each=100)
    assert "cannot be shown" not in messages
    assert both > first + 150
    messages, third = add(7, each=15)
    assert "cannot be shown" in messages
    assert third <= 45


def test_new_images_that_are_given_again_stay_among_the_newest(model_copy, tmp_path):
    counts = []
    for seed, each in ((5, 110), (6, 10)):
        first = calibrate(model_copy, data=tiny.write_pictures(tmp_path / "new", each, seed))[0]
        counts.append(Record.load(model_copy, first).evidence.newest.sum())
        assert "cannot be shown" not in (first.advice or "")
    assert counts[0] < counts[1] <= counts[0] + 30


def test_fitted_images_and_their_near_duplicates_are_not_new(model_copy, train, tmp_path):
    with pytest.raises(DataError, match="already met"):
        calibrate(model_copy, data=train)
    for path in sorted(train.glob("*/*.bmp"))[::20]:
        (tmp_path / "again" / path.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(path).save(
            tmp_path / "again" / path.parent.name / f"{path.stem}.jpg", quality=90
        )
    calibrate(model_copy, data=tmp_path / "again")
    assert counted(model_copy) == 300


def test_the_record_holds_no_path_and_no_pickle(model_folder, train):
    with np.load(model_folder / "calibration.npz", allow_pickle=False) as arrays:
        stored = b"".join(array.tobytes() for array in arrays.values())
    for content in (stored, *contents(model_folder).values()):
        assert str(train.parent).encode() not in content
        assert b".bmp" not in content


@pytest.mark.parametrize("damage", ["missing", "cut short", "scrambled", "stale"])
def test_a_bad_record_stops_calibration_but_not_prediction(model_copy, model_folder, damage):
    path = model_copy / "calibration.npz"
    calibrate(model_copy)
    path.unlink()
    if damage != "missing":
        content = (model_folder / path.name).read_bytes()
        damaged = {
            "cut short": content[:500],
            "scrambled": content[:70] + bytes(40) + content[110:],
        }
        path.write_bytes(damaged.get(damage, content))
    with pytest.raises(ModelError, match=r"calibration\.npz"):
        calibrate(model_copy)
    assert offramp.load(model_copy).classes == tiny.CLASSES


@pytest.mark.parametrize("alpha", [0, 1, 5, "nan"])
def test_an_impossible_alpha_changes_nothing(model_copy, cli, alpha):
    before = contents(model_copy)
    status, _, messages = cli("calibrate", model_copy, "--alpha", alpha)
    assert (status, contents(model_copy)) == (2, before)
    assert "alpha" in messages


def test_an_alpha_that_the_last_exit_alone_exceeds_is_refused(model_copy):
    stage = read_folder(model_copy).stages[0]
    record = Record.load(model_copy, stage)
    flawless = replace(record.evidence, reference=record.evidence.labels)
    replace(record, evidence=flawless).save(model_copy, stage.export_id)
    with pytest.raises(UsageError, match="export again"):
        calibrate(model_copy, alpha=0.02)
    at_its_own_alpha = calibrate(model_copy)
    assert [stage.threshold for stage in at_its_own_alpha] == [None] * 3
    assert at_its_own_alpha[0].loss_bound > 0.025
    assert "export again" in at_its_own_alpha[0].advice


def test_a_full_disk_leaves_the_model_whole(model_copy, cli, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(model_copy)
    monkeypatch.setattr(Record, "save", full)
    status, _, messages = cli("calibrate", model_copy, "--alpha", 0.2)
    assert (status, contents(model_copy)) == (1, before)
    assert "No space left" in messages
    assert list(model_copy.parent.iterdir()) == [model_copy]


KILLER = """
import os, sys
from offramp_calibrate.recalibration import calibrate
from offramp.format.folder import read_folder
from pathlib import Path

folder = Path(sys.argv[1])
for moment in range(1, 1000):
    if (child := os.fork()) == 0:
        seen = []
        def kill(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"):
                seen.append(event)
                if len(seen) == moment:
                    os.kill(os.getpid(), 9)
        sys.addaudithook(kill)
        calibrate(folder, alpha=0.2)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    print(read_folder(folder).stages[0].alpha)
    if status != 9:
        sys.exit(status)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the swap takes two steps")
def test_killed_at_each_file_operation_in_turn(model_copy):
    command = [sys.executable, "-c", KILLER, model_copy]
    alphas = subprocess.run(command, capture_output=True, check=True, timeout=200).stdout.split()
    assert len(alphas) > 20
    assert (alphas[0], alphas[-1]) == (b"0.025", b"0.2")
    assert list(model_copy.parent.iterdir()) == [model_copy]


def test_a_swap_in_two_steps_works_and_is_mended_if_cut_off(model_copy, monkeypatch):
    monkeypatch.setattr(publishing, "_RENAME_EXCHANGE", 2**20)  # refused, as by some file systems
    assert calibrate(model_copy, alpha=0.2) == read_folder(model_copy).stages
    model_copy.rename(model_copy.with_name(".model.offramp-old"))
    assert calibrate(model_copy)[0].alpha == 0.2
    assert list(model_copy.parent.iterdir()) == [model_copy]


def test_the_folder_that_the_shell_is_in_is_not_swapped_away(model_copy, cli, monkeypatch):
    monkeypatch.chdir(model_copy)
    status, _, messages = cli("calibrate", ".")
    assert status == 2
    assert "from outside" in messages


def test_the_users_files_in_the_folder_stay(model_copy):
    (model_copy / "notes").mkdir()
    (model_copy / "notes" / "stage_1.onnx").write_text("mine")
    calibrate(model_copy)
    assert (model_copy / "notes" / "stage_1.onnx").read_text() == "mine"


def test_evaluate_scores_by_name_and_counts_what_it_skips(model, held_out, tmp_path, cli):
    shutil.copytree(held_out / "vertical", tmp_path / "vertical")
    (tmp_path / "horizontal").mkdir()
    shutil.copy(next((held_out / "horizontal").iterdir()), tmp_path / "horizontal")
    right = {
        name: [p.label == name for p in model.predict_many((tmp_path / name).iterdir())]
        for name in ("horizontal", "vertical")
    }
    (tmp_path / "horizontal" / "0.jpg").write_bytes(b"broken")
    status, output, messages = cli("evaluate", model.folder, "--data", tmp_path, "--json")
    summary = json.loads(output)
    assert (status, summary["images"], summary["unreadable"]) == (1, 41, 1)
    assert summary["accuracy"] == pytest.approx(sum(map(sum, right.values())) / 41)
    assert summary["macro_accuracy"] == pytest.approx(np.mean([np.mean(r) for r in right.values()]))
    assert sum(summary["exit_shares"]) == pytest.approx(1)
    assert "0.jpg" in messages


def test_evaluate_notices_training_images_and_unknown_labels(model_folder, train, tmp_path, cli):
    _, output, messages = cli("evaluate", model_folder, "--data", train, "--json")
    assert json.loads(output)["seen_in_training"] == 300
    assert "flatters" in messages
    tiny.write_pictures(tmp_path, each=1, names=["zebra"])
    status, _, messages = cli("evaluate", model_folder, "--data", tmp_path)
    assert status == 1
    assert "'zebra'" in messages
