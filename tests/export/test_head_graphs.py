import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from scipy.special import softmax
from scipy.stats import entropy

import offramp
from offramp_calibrate.classifiers import HEADS
from offramp_calibrate.evidence import CONFIDENCES, Outcomes
from offramp_calibrate.heads import Trainer
from offramp_calibrate.rules import RULES
from offramp_calibrate.scaling import SCALINGS
from offramp_export import export
from offramp_export.graph.building import Builder, input_value
from offramp_export.packing import pack
from offramp_export.write.confidences import CONFIDENCE_GRAPHS
from offramp_export.write.heads import head_graph


def run(add, rows):
    graph, x = Builder(), input_value("x", np.float32, ["n", rows.shape[1]])
    model = ir.to_proto(graph.model([x], [add(graph, x)]))
    (got,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": rows})
    return got, {node.domain for node in model.graph.node}


def fitted(kind, classes, gaps=1, scaling=SCALINGS[0]):
    """A head of classes that differ in size and overlap, and features that it has not seen."""
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(classes), 5 + np.arange(classes) % 4) * gaps
    centres = random.normal(5, 1, (classes * gaps, 40))
    features, new = (centres[labels] + random.normal(0, 1.5, (2, len(labels), 40))).astype("f")
    features[:, 0] = new[:, 0] = 0  # a dead channel
    trainer = Trainer(labels, np.arange(len(labels)), classes * gaps, scaling=scaling)
    return trainer.fit(features, kind, 0.1), new


@pytest.mark.parametrize("classes", [2, 3, 30])
@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("gaps", [1, 2], ids=["all classes", "some absent"])
def test_heads_agree_with_scikit_learn(kind, classes, gaps):
    head, features = fitted(kind, classes, gaps)
    got, domains = run(head_graph(head), features)
    own, scaled = got[:, ::gaps], head.scaling.apply(features)
    if kind in ("random-forest", "knn", "logistic"):
        shares = softmax(own, axis=1) if kind == "logistic" else own
        np.testing.assert_allclose(shares, head.classifier.predict_proba(scaled), atol=1e-4)
    else:
        wanted = head.classifier.decision_function(scaled)
        np.testing.assert_allclose(own[:, 1] if classes == 2 else own, wanted, atol=1e-4)
    np.testing.assert_allclose(got, head.scores(features), atol=1e-4)
    ranked = np.sort(got, axis=1)
    clear = ranked[:, -1] - ranked[:, -2] > (
        0.67 if (kind, classes > 2) == ("rbf-svm", True) else 1e-4
    )
    assert clear.mean() > 0.5
    assert (got.argmax(axis=1) == head.classifier.predict(scaled))[clear].all()
    assert domains == ({"", "ai.onnx.ml"} if kind == "random-forest" else {""})


def test_more_classes_than_a_byte_holds():
    head, features = fitted("ls-svm", 257)
    np.testing.assert_allclose(run(head_graph(head), features)[0], head.scores(features), atol=1e-4)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("kind", ["linear-svm", "rbf-svm", "knn"])
def test_scalings(kind, scaling):
    head, features = fitted(kind, 3, scaling=scaling)
    scaled = head.scaling.apply(features)
    assert np.allclose(np.linalg.norm(scaled, axis=1), 1) == ("l2" in scaling)
    assert (abs(scaled.mean()) < 0.1 * scaled.std()) == ("standard" in scaling)
    np.testing.assert_allclose(run(head_graph(head), features)[0], head.scores(features), atol=1e-3)


@pytest.mark.parametrize("measure", CONFIDENCES)
def test_confidences(measure):
    scores = np.random.default_rng(0).normal(0, 3, (20, 9)).astype("f")
    scores[0] *= 100
    ranked, posteriors = np.sort(scores), softmax(scores, axis=1)
    wanted = {
        "margin": ranked[:, -1] - ranked[:, -2],
        "top": ranked[:, -1],
        "posterior": posteriors.max(axis=1),
        "entropy": -entropy(posteriors, axis=1),
    }[measure]
    np.testing.assert_allclose(Outcomes.of(scores, measure, 2).confidence, wanted, atol=1e-5)
    np.testing.assert_allclose(run(CONFIDENCE_GRAPHS[measure], scores)[0], wanted, atol=1e-5)


@pytest.fixture
def paper(backbone_file, train, tmp_path):
    def paper(**options):
        options = {"method": "paper", "exits": "down,last", "alpha": 0.1, **options}
        export(backbone_file, train, tmp_path / "out", preprocess="inception", **options)
        return offramp.load(tmp_path / "out", "cpu")

    return paper


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_exports_and_answers_early(paper, held_out_paths, rule):
    model = paper(rule=rule, **({"exits": "down@32,last@48"} if rule == "cdl" else {}))
    predictions = list(model.predict_many(held_out_paths))
    early = [
        p.label == path.parent.name
        for p, path in zip(predictions, held_out_paths, strict=True)
        if p.exit == 1
    ]
    assert model.stages[0].origin.head == (RULES[rule].head or "linear-svm")
    assert len(early) > 10
    assert np.mean(early) > 0.5  # of three classes


def test_cdl_sees_the_whole_feature_map(paper):
    model = paper(rule="cdl", exits="last@32")
    shapes = [list(w.dims) for w in onnx.load(model.folder / "stage_1.onnx").graph.initializer]
    assert [3, 8 * 8 * 32] in shapes


@pytest.mark.parametrize(("rule", "stored"), [("fixed", 0.25), ("branchynet", -0.25)])
def test_a_given_threshold_outlasts_calibration(paper, cli, rule, stored):
    model = paper(rule=rule, threshold=0.25)
    assert cli("calibrate", model.folder, "--alpha", 0.3)[0] == 0
    assert [stage.threshold for stage in offramp.load(model.folder).stages] == [stored, None]


@pytest.mark.parametrize(("head", "vote"), [("random-forest", 0.01), ("knn", 0.2)])
def test_thresholds_lie_between_counts_of_votes_and_the_heads_pack(paper, tmp_path, head, vote):
    model = paper(head=head, rule="flat", alpha=0.02)
    assert 1e-6 < model.stages[0].threshold % vote < vote - 1e-6
    assert pack(model.folder, tmp_path / "packed.onnx").stat().st_size  # it checks its answers


def test_a_search_under_a_given_threshold_stays_within_alpha(backbone_file, train, tmp_path):
    options = {"rule": "branchynet", "threshold": 0.3, "precision": "fp32", "alpha": 0.05}
    stages = export(backbone_file, train, tmp_path / "out", preprocess="inception", **options)
    assert stages[0].rule == "branchynet=0.3"
    assert stages[0].estimated_loss <= 0.05


def test_another_head_in_a_precision_that_too_few_images_cannot_vouch_for(
    backbone_file, held_out, tmp_path
):
    options = {"head": "logistic", "precision": "int8", "preprocess": "inception"}
    (stage,) = export(backbone_file, held_out, tmp_path / "out", **options)
    assert stage.origin.reference == f"{stage.exit} (int8)"


def test_a_rule_that_comes_out_badly_says_so(paper, caplog):
    paper(head="knn", rule="fixed", exits="stem@16,last", alpha=0.01)
    assert "does not bound the loss" in caplog.text
    paper(head="knn", reject=True, alpha=0.01)
    assert "--reject-share sets that share" in caplog.text
