"""Figures by class, images that are set aside, and audits."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_score

import offramp
import tiny
from offramp_calibrate.record import Record
from offramp_export import export
from offramp_export.lanes import features

QUICK = {"exits": "last", "precision": "fp32", "preprocess": "inception", "device": "cpu"}


def test_figures_by_class_agree_with_other_libraries(cli, model, held_out, held_out_paths):
    summary = offramp.evaluate(model, held_out)
    assert summary == json.loads(cli("evaluate", model.folder, "--data", held_out, "--json")[1])
    labels = [path.parent.name for path in held_out_paths]
    answers = [each.label for each in model.predict_many(held_out_paths)]
    assert summary["confusion"] == confusion_matrix(labels, answers).tolist()
    for index, precision in enumerate(precision_score(labels, answers, average=None)):
        own, right = summary["classes"][tiny.CLASSES[index]], summary["confusion"][index][index]
        low, high = binomtest(right, 40).proportion_ci(method="wilson")
        expected = {"recall": right / 40, "recall_low": low, "recall_high": high}
        assert own == pytest.approx({"images": 40, "precision": precision, **expected}, abs=1e-4)
    assert "as vertical" in cli("evaluate", model.folder, "--data", held_out)[1]
    assert "The weakest classes: " in cli("inspect", model.folder)[1]


def test_whole_groups_are_set_aside_listed_and_tested_on(cli, backbone_file, train, tmp_path):
    paths = sorted(train.glob("*/*"))
    groups = {str(path): number // 5 for number, path in enumerate(paths)}
    rows = (f"{path},{path.parent.name},{groups[str(path)]}" for path in paths)
    (tmp_path / "all.csv").write_text("\n".join(["path,label,group", *rows]))
    command = [
        "export",
        "--backbone",
        backbone_file,
        "--data",
        tmp_path / "all.csv",
        "--holdout",
        0.2,
    ]
    command += ["--out", tmp_path / "m", *(x for key in QUICK for x in (f"--{key}", QUICK[key]))]
    status, printed, _ = cli(*command)
    assert status == 0 and "on 60 images" in printed

    listed = tmp_path / "m.holdout.csv"
    aside = [row["path"] for row in csv.DictReader(listed.read_text().splitlines())]
    assert len({groups[path] for path in aside}) == 12
    model = offramp.load(tmp_path / "m", "cpu")
    assert len(Record.load(model.folder, model.stages[0]).hashes) == 240
    assert offramp.evaluate(model, listed)["seen_in_training"] == 0
    listed.write_text("mine")
    assert (cli(*command)[0], listed.read_text()) == (2, "mine")


def altered(source, target, change):
    target.mkdir()
    for number, path in enumerate(source.glob("*/*")):
        change(Image.open(path)).save(target / f"{number}.bmp")
    return target


def audit(cli, model, images):
    status, printed, _ = cli("audit", model, images, "--json")
    result = json.loads(printed)
    assert status == result["alarm"]
    return result


def test_an_audit_counts_changed_answers_and_stays_calm(cli, model, held_out, held_out_paths):
    result = audit(cli, model.folder, held_out)
    images = [model.recipe.read(path) for path in held_out_paths]
    last = [model.classes[list(model.every_stage([x]))[-1].scores.argmax()] for x in images]
    changed = np.mean([model.predict(x).label != y for x, y in zip(images, last, strict=True)])
    assert (result["changed"], result["alarm"]) == (pytest.approx(changed), False)
    assert audit(cli, model.folder, held_out_paths[0])["within_alpha"] is None


def test_a_model_of_one_exit_notices_a_blur_until_it_is_calibrated_on_it(
    cli, backbone_file, train, held_out, tmp_path
):
    export(backbone_file, train, tmp_path / "m", **QUICK)
    assert audit(cli, tmp_path / "m", held_out)["within_alpha"] is True
    blurred = altered(held_out, tmp_path / "blurred", lambda x: x.filter(ImageFilter.BoxBlur(2)))
    shifts = audit(cli, tmp_path / "m", blurred)["shifts"]
    assert shifts["confidence"]["alarm"] and shifts["sharpness"]["alarm"]
    assert "SHIFTED" in cli("audit", tmp_path / "m", blurred)[1]
    assert cli("calibrate", tmp_path / "m", "--unlabelled", blurred)[0] == 0
    assert not audit(cli, tmp_path / "m", blurred)["alarm"]


def test_a_model_of_format_1_is_audited_from_its_record(cli, held_out, tmp_path):
    stored = Path(__file__).parents[1] / "runtime/format_1/model"
    assert not audit(cli, stored, held_out)["alarm"]
    assert audit(
        cli, stored, altered(held_out, tmp_path / "dark", lambda x: x.point(lambda v: v // 5))
    )["alarm"]


def test_an_export_with_added_images_repeats_no_pass(backbone_file, tmp_path, monkeypatch):
    passed, run = [], features.run_pass
    monkeypatch.setattr(features, "run_pass", lambda x, y, *z: passed.extend(y) or run(x, y, *z))
    data = tiny.write_pictures(tmp_path / "data", each=20, seed=6, names=tiny.CLASSES[:2])
    options = QUICK | {"exits": "down@48,last", "precision": "int8", "pooling": "average"}
    export(backbone_file, data, tmp_path / "m", **options)
    passed.clear()
    export(backbone_file, tiny.write_pictures(data, each=5, seed=7), tmp_path / "m", **options)
    assert {picture.path.name[0] for picture in passed} == {"7"}
