import json

import numpy as np
import onnxruntime
import pytest

import offramp
from offramp.errors import DataError, UsageError
from offramp.format.metadata import Floor
from offramp_calibrate.evidence import Evidence, Outcomes, route
from offramp_calibrate.floors import misses_allowed, parse_floors, warn_of_few_new, with_floors
from offramp_calibrate.promise import Promise
from offramp_calibrate.recalibration import calibrate, with_new_images
from offramp_export import export

CLASSES = ("good", "crack", "dent, deep")


def evidence_of(labels, random, skills=(1.0, 2.2)):
    """An early exit and a last one, which find the same images hard."""
    shared, exits = random.normal(size=(len(labels), 3)), []
    for skill in skills:
        scores = skill * np.eye(3)[labels] + shared + 0.3 * random.normal(size=shared.shape)
        exits.append(Outcomes.of((scores + np.eye(3)[0]).astype("f"), "margin"))
    return Evidence(labels, np.arange(len(labels)), exits[-1].answers, exits, True)


def test_the_floor_holds_through_the_cascade_in_19_draws_of_20():
    random, floors = np.random.default_rng(0), [Floor(("crack",), 0.9)]
    cracks, recalls, early = evidence_of(np.ones(20_000, int), random, (2, 2.2)), [], []
    for _ in range(120):
        seen = evidence_of(np.repeat([0, 1, 2], [500, 150, 150]), random, (2, 2.2))
        leaning, leans = with_floors(seen, floors, CLASSES)
        thresholds = Promise(leaning, 0.1).thresholds()
        exits = [
            Outcomes.of(x.all_scores(3) + y, "margin")
            for x, y in zip(cracks.exits, leans, strict=True)
        ]
        leaves, answers = route(exits, thresholds)
        recalls.append(np.mean(answers == 1))
        early.append(np.mean(leaves == 0))
    assert np.mean(np.array(recalls) < 0.9) < 0.09
    assert np.mean(recalls) < 0.96 and np.mean(early) > 0.5


def test_several_floors_hold_together_or_are_refused():
    labels = np.repeat([0, 1, 2], 300)
    seen = evidence_of(labels, np.random.default_rng(0))
    leaning, _ = with_floors(
        seen, parse_floors(["crack=0.85", "dent, deep=0.85"], CLASSES), CLASSES
    )
    assert all(np.mean(leaning.reference[labels == x] == x) > 0.88 for x in (1, 2))
    with pytest.raises(DataError, match="cannot all be kept"):
        with_floors(seen, parse_floors({"crack": 0.98, "good": 0.98}, CLASSES), CLASSES)


def test_too_few_images_are_told_how_many_more():
    assert [misses_allowed(count, 0.9) for count in (28, 29, 46, 100)] == [-1, 0, 1, 4]
    seen = evidence_of(np.repeat([0, 1, 2], 20), np.random.default_rng(0))
    with pytest.raises(DataError, match="add at least 9 more"):
        with_floors(seen, [Floor(("crack",), 0.9)], CLASSES)


@pytest.mark.parametrize(
    "specs", ["crack", "crack=1", "crack=nan", "hole=0.9", ["crack=0.9", "good,crack=0.8"]]
)
def test_a_wrong_floor_is_a_usage_error(specs):
    with pytest.raises(UsageError, match="--min-recall"):
        parse_floors(specs, CLASSES)


def test_a_floor_holds_in_every_interface_and_can_be_lifted(
    cli, model_copy, held_out, held_out_paths
):
    def labels():
        return [each.label for each in offramp.load(model_copy, "cpu").predict_many(held_out_paths)]

    before = labels()
    status, printed, _ = cli(
        "calibrate", model_copy, "--alpha", 0.1, "--min-recall", "diagonal=0.95"
    )
    assert status == 0 and "costs false alarms" in printed
    (floor,) = calibrate(model_copy)[0].floors
    assert floor.estimated_recall > 0.97 and floor.false_alarms > floor.false_alarms_without
    after = labels()
    assert after.count("diagonal") > before.count("diagonal")

    report = model_copy.with_suffix(".html")
    summary = json.loads(
        cli("evaluate", model_copy, "--data", held_out, "--json", "--report", report)[1]
    )
    assert summary["floors"][0]["recall"] == after[:40].count("diagonal") / 40 >= 0.95
    assert "Misses against false alarms" in report.read_text()

    assert cli("pack", model_copy, "--out", model_copy.with_suffix(".onnx"))[0] == 0
    packed, model = (
        onnxruntime.InferenceSession(model_copy.with_suffix(".onnx")),
        offramp.load(model_copy, "cpu"),
    )
    for path in held_out_paths:
        label, exit = packed.run(["label", "exit"], {"image": model.recipe.read(path)[np.newaxis]})
        own = model.predict(path)
        assert (model.classes[label.item()], exit.item()) == (own.label, own.exit)
    assert calibrate(model_copy, alpha=0.025, min_recall="diagonal=0")[0].floors == ()
    assert labels() == before


def test_an_export_plans_for_its_floor(backbone_file, train, held_out, tmp_path):
    options = {"preprocess": "inception", "device": "cpu", "alpha": 0.08, "min_size": 48}
    stages = export(backbone_file, train, tmp_path / "out", min_recall="vertical=0.9", **options)
    assert stages[0].origin.reference == f"{stages[-1].exit} (fp32)"
    assert offramp.evaluate(tmp_path / "out", held_out)["classes"]["vertical"]["recall_high"] > 0.9
    with pytest.raises(UsageError, match="not with --reject"):
        export(
            backbone_file,
            train,
            tmp_path / "out",
            min_recall="vertical=0.9",
            reject=True,
            **options,
        )


def test_a_floor_keeps_to_the_latest_images_that_can_test_it(caplog):
    random, floors = np.random.default_rng(0), [Floor(("crack",), 0.9)]

    def add(evidence, labels, skills):
        exits = evidence_of(labels.clip(0), random, skills).exits
        return with_new_images(evidence, labels, np.arange(len(labels)), exits, alpha=0.1)

    def lean(evidence):
        return with_floors(evidence, floors, CLASSES)[1][-1][1]

    exported = evidence_of(np.repeat([0, 1, 2], 2000), random)
    harder = add(exported, np.repeat([0, 1], 200), (0.5, 0.5))
    assert lean(add(harder, np.full(400, -1), (1, 1))) == lean(harder) > lean(exported) + 1
    few = add(exported, np.repeat([0, 1], [300, 20]), (0.5, 0.5))
    warn_of_few_new(floors, CLASSES, few)
    assert lean(few) > lean(exported) + 0.5 and "at least 9 more" in caplog.text


def test_a_floor_is_not_fitted_on_scores_that_were_not_kept():
    scores = np.random.default_rng(0).normal(size=(600, 6))
    evidence = Evidence.of_reference(np.arange(600) % 6, np.arange(600), scores)
    with pytest.raises(UsageError, match="needs them all"):
        with_floors(evidence, [Floor(("a",), 0.9)], "abcdef")
