import base64
import errno
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from PIL import Image

import offramp
import tiny
from offramp.data.datasets import read_dataset
from offramp_calibrate.evaluation import evaluate, score_every_exit
from offramp_calibrate.promise import Promise
from offramp_calibrate.recalibration import calibrate
from offramp_calibrate.record import Record
from offramp_calibrate.report import findings
from offramp_calibrate.report.page import render
from offramp_calibrate.report.tradeoff import mean_time, sweep
from offramp_export import export


class Page(HTMLParser):
    """The tags of a page, and the text of each section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._section = [], {"top": ""}, "top"
        self.feed(html)
        self.text = {name: " ".join(text.split()) for name, text in self.text.items()}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self._section = dict(attributes)["id"]
            self.text[self._section] = ""

    def handle_data(self, data):
        self.text[self._section] += f" {data}"

    def images(self, kind):
        sources = (found["src"].split(",") for tag, found in self.tags if tag == "img")
        return [base64.b64decode(content) for header, content in sources if kind in header]


@pytest.fixture(scope="module")
def evaluation(model, held_out):
    return evaluate(model, read_dataset(held_out, "evaluate"))


@pytest.fixture(scope="module")
def exits(model, evaluation):
    return score_every_exit(model, evaluation.pictures, 3)


@pytest.fixture(scope="module")
def calibration(model):
    return Record.load(model.folder, model.stages[0]).evidence


def test_the_page_is_self_contained_and_agrees_with_the_results(
    cli, model, held_out, evaluation, tmp_path
):
    path = tmp_path / "report.html"
    status, out, _ = cli("evaluate", model.folder, "--data", held_out, "--json", "--report", path)
    summary, page = json.loads(out), Page(path.read_text("utf-8"))
    assert status == 0
    assert list(tmp_path.iterdir()) == [path]
    assert f"Accuracy {summary['accuracy']:.1%}" in page.text["top"]
    keys = ("exit_shares", "exit_accuracies", "exit_calibration_errors")
    for stage, share, accuracy, error in zip(model.stages, *map(summary.get, keys), strict=True):
        assert f"{share:.1%} {stage.share:.1%} {accuracy:.1%} {error:.1%}" in page.text["exits"]
    assert "estimated" in page.text["tradeoff"]
    assert len(page.images("svg")) == 3
    assert len(page.images("jpeg")) == min(24, np.sum(evaluation.answers != evaluation.labels))
    for tag, attributes in page.tags:
        assert tag != "script"
        assert "href" not in attributes
        assert attributes.get("src", "data:").startswith("data:")


@pytest.mark.parametrize("alpha", [0.025, 0.2])
def test_a_point_is_what_calibrating_to_its_alpha_gives(
    model, model_copy, held_out, evaluation, calibration, exits, alpha
):
    points = sweep(model.stages, calibration, exits, evaluation.labels, [1, 2, 4])
    (point,) = (point for point in points if point.alpha == alpha)
    calibrate(model_copy, alpha)
    real = evaluate(offramp.load(model_copy, "cpu"), read_dataset(held_out, "evaluate"))
    summary = real.summary()
    assert point.shares == summary["exit_shares"]
    assert (point.accuracy, point.macro_accuracy) == (
        summary["accuracy"],
        summary["macro_accuracy"],
    )
    assert point.milliseconds == pytest.approx(np.dot(point.shares, [1, 3, 7]))


def test_alphas_that_the_last_exit_cannot_keep_are_skipped(model, evaluation, calibration, exits):
    labels, last = calibration.labels, calibration.exits[-1].answers
    reference = last.copy()
    mended = np.flatnonzero(last != labels)[:3]
    reference[mended] = labels[mended]
    evidence = replace(calibration, reference=reference, last_is_reference=False)
    assert 0.03 < Promise(evidence, 0.1).last_exit_loss().bound < 0.05
    points = sweep(model.stages, evidence, exits, evaluation.labels, [1, 2, 4])
    assert [point.alpha for point in points] == [0.025, 0.05, 0.1, 0.2]


def test_closed_stages_cost_time_only_if_they_feed_another(model):
    first, second, last = (structs.replace(stage, blends=False) for stage in model.stages)
    closed = [structs.replace(stage, threshold=None) for stage in (first, second)]
    assert mean_time([*closed, last], [1, 2, 4], np.array([2, 2])) == 4
    assert mean_time([closed[0], second, last], [1, 2, 4], np.array([1, 2])) == 5


def test_findings_put_the_worst_first():
    labels = np.array([0, 0, 0, 0, 2, 2, 3])
    answers = np.array([0, 0, 2, 2, 1, 0, 3])
    last = np.array([0, 0, 0, 2, 2, 2, 0])
    results = findings.class_results(labels, answers, last)
    assert results == [(2, 2, 0, 1), (0, 4, 0.5, 0.75), (3, 1, 1, 0)]
    assert [result.loss for result in results] == [1, 0.25, -1]
    assert findings.confusions(labels, answers) == [(0, 2, 2, 0.5), (2, 1, 1, 0.5), (2, 0, 1, 0.5)]
    probabilities = np.array([1, 1, 0.5, 0.9, 0.6, 0.7, 1])
    assert findings.mistakes(labels, answers, probabilities) == [3, 5, 4, 2]


def test_the_first_thumbnail_is_the_surest_mistake(evaluation):
    right = replace(evaluation, labels=evaluation.answers.copy())
    surest = right.probabilities.argmax()
    right.labels[[surest, right.probabilities.argmin()]] += 1
    right.labels[:] %= 3
    first, _ = Page(render(right)).images("jpeg")
    shown = np.asarray(Image.open(io.BytesIO(first)).convert("L").resize((24, 24)), float)
    originals = [Image.open(picture.path).convert("L") for picture in right.pictures]
    gaps = [np.abs(shown - np.asarray(image.resize((24, 24)))).mean() for image in originals]
    assert np.argmin(gaps) == surest


def test_a_thousand_classes_are_charted_and_folded_away(model_folder, evaluation):
    model = offramp.load(model_folder, "cpu")
    model.classes = tuple(f"${number}^$" for number in range(1000))
    labels = 8 * np.arange(len(evaluation.labels))
    answers = labels + (labels % 3 == 1)
    page = Page(render(replace(evaluation, model=model, labels=labels, answers=answers)))
    before, folded = page.text["classes"].split("All 120 classes")
    assert "120 of the model's 1,000 classes" in before
    assert before.count("^$") <= 30
    assert folded.count("^$") == 120
    assert len(page.images("svg")) == 5


def test_without_calibration_or_mistakes_the_page_says_so(model_copy, evaluation):
    (model_copy / "calibration.npz").unlink()
    model = offramp.load(model_copy, "cpu")
    page = Page(render(replace(evaluation, model=model, labels=evaluation.answers)))
    assert "need calibration.npz" in page.text["tradeoff"]
    assert "None" in page.text["mistakes"]
    assert len(page.images("")) == 1  # the misses against the false alarms


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse these file names")
def test_names_stay_text_in_a_model_of_one_exit_and_two_classes(cli, backbone_file, tmp_path):
    names = ('<script>"a"', "$\\frac{$ & 猫")
    data = tiny.write_pictures(tmp_path / "data", each=10, names=names)
    out, path = tmp_path / "<i>", tmp_path / "report.html"
    settings = {"precision": "fp32", "pooling": "grid", "preprocess": "inception"}
    export(backbone_file, data, out, exits="last", **settings)
    mislabelled = data / names[0] / os.fsdecode(b"<u>\xff.bmp")
    shutil.move(next((data / names[1]).iterdir()), mislabelled)
    assert cli("evaluate", out, "--data", data, "--report", path)[0] == 0
    page = Page(path.read_text("utf-8"))
    assert not {"script", "i", "u"} & {tag for tag, _ in page.tags}
    assert all(name in page.text["classes"] for name in names)
    assert "<u>\\udcff.bmp" in page.text["mistakes"]
    assert "one exit" in page.text["tradeoff"]
    assert "fitted on 20 of these images" in page.text["top"]


@pytest.mark.parametrize("name", ["missing/report.html", "list.csv", "folder.html"])
def test_a_bad_path_is_refused_before_any_work(cli, tmp_path, name):
    (tmp_path / "folder.html").mkdir()
    status, _, err = cli("evaluate", tmp_path, "--data", "absent", "--report", tmp_path / name)
    assert status == 2
    assert name in err


def test_a_failed_write_keeps_the_results_and_the_old_report(
    cli, model_folder, held_out, tmp_path, monkeypatch
):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:100].encode(encoding))
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "report.html"
    path.write_text(old := "<title>model: Offramp evaluation</title>")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    status, out, err = cli("evaluate", model_folder, "--data", held_out, "--json", "--report", path)
    assert (status, json.loads(out)["images"]) == (1, 120)
    assert "No space left" in err
    assert [each.read_text() for each in tmp_path.iterdir()] == [old]


def test_only_the_report_needs_the_export_extra(model_folder, held_out, tmp_path):
    program = (
        "import sys; sys.modules.update(jinja2=None, matplotlib=None, scipy=None, sklearn=None); "
        "from offramp.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "evaluate", model_folder, "--data", held_out]
    subprocess.run(command, check=True, capture_output=True)
    refused = subprocess.run([*command, "--report", tmp_path / "r.html"], capture_output=True)
    assert refused.returncode == 1
    assert b"pip install '.[export]'" in refused.stderr


def test_it_replaces_only_its_own_page(cli, model_folder, held_out, tmp_path):
    command = "evaluate", model_folder, "--data", held_out, "--report", tmp_path / "index.html"
    assert cli(*command)[0] == cli(*command)[0] == 0
    (tmp_path / "index.html").write_text("<title>Mine</title>")
    status, _, messages = cli(*command)
    assert status == 2 and "left alone" in messages
    assert (tmp_path / "index.html").read_text() == "<title>Mine</title>"
