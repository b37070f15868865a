import numpy as np
import onnxruntime
import pytest
from sklearn.linear_model import LogisticRegression

import offramp
import tiny
from offramp.errors import BackboneError, DataError
from offramp.images.reading import read_image
from offramp_export import export
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, open_job


def outputs(model, paths):
    pixels = np.stack([read_image(path, None) for path in paths]).transpose(0, 3, 1, 2)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"input": pixels.astype(np.float32) / 127.5 - 1})[0]


def classifier(train, ending):
    """A trained network. It has a fourth class that no picture shows, or else one sigmoid."""
    net, paths = tiny.Net(), sorted(train.glob("*/*"))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", tiny.resnet(net)))
    features, labels = outputs(net.model(pooled), paths), np.repeat([0, 1, 2], 100)
    fit = LogisticRegression(C=10, max_iter=2000).fit(
        features, labels == 1 if ending == "Sigmoid" else labels
    )
    weights, bias = fit.coef_, fit.intercept_
    if ending != "Sigmoid":
        weights, bias = np.vstack([weights, 0 * weights[0]]), np.append(bias, -50)
    logits = net.op("Gemm", pooled, net.constant(weights), net.constant(bias), transB=1)
    return net, net.op(ending, logits)


@pytest.mark.parametrize("ending", ["Identity", "Softmax", "Sigmoid"])
def test_it_gives_the_classifiers_answers_without_labels(train, held_out_paths, tmp_path, ending):
    net, output = classifier(train, ending)
    file = net.save(output, tmp_path / "mine.onnx")
    options = {"exits": "block1@64,block2,last", "alpha": 0.08, "preprocess": "inception"}
    export(file, None, tmp_path / "out", keep_head=True, unlabelled=train, **options)
    model = offramp.load(tmp_path / "out", "cpu")

    own = outputs(net.model(output), held_out_paths)
    own = np.hstack([1 - own, own]) if ending == "Sigmoid" else own
    own = np.exp(own) / np.exp(own).sum(axis=1, keepdims=True) if ending == "Identity" else own
    predictions = list(model.predict_many(held_out_paths))
    changed = np.array([int(p.label) for p in predictions]) != own.argmax(axis=1)
    last = np.array([p.exit for p in predictions]) == 3
    assert model.classes == tuple(map(str, range(own.shape[1])))
    assert changed.mean() <= 0.08
    assert 0 < last.mean() < 0.8
    assert not changed[last].any()
    probabilities = np.array([p.probability for p in predictions])
    np.testing.assert_allclose(probabilities[last], own.max(axis=1)[last], atol=1e-3)


def test_planning_ends_at_the_classifier_and_names_come_from_a_file(train, tmp_path):
    net, output = classifier(train, "Softmax")
    file, names = net.save(output, tmp_path / "mine.onnx"), tmp_path / "names.txt"
    options = {"keep_head": True, "classes": names, "alpha": 0.08, "preprocess": "inception"}
    names.write_bytes("\ufeffcrane\r\n007\r\ncrane\r\ncafé \r\n\r\n".encode())
    stages = export(file, train, tmp_path / "out", **options)
    assert stages[-1].classes == ("crane (0)", "007", "crane (2)", "café")
    assert (stages[-1].exit, stages[-1].blends) == ("classifier@96", False)
    names.write_text("a\nb\n")
    with pytest.raises(DataError, match="2 names, but the classifier has 4"):
        export(file, train, tmp_path / "out", **options)


def test_a_bare_backbone_has_no_head_to_keep(backbone_file, train, tmp_path):
    with pytest.raises(BackboneError, match="ends in class scores"):
        export(
            backbone_file,
            None,
            tmp_path / "out",
            keep_head=True,
            unlabelled=train,
            preprocess="unit",
        )


def test_past_the_screening_sample_every_image_tests_the_plan(train, tmp_path, monkeypatch):
    monkeypatch.setattr("offramp_export.plan.screening._SCREENING_IMAGES", 150)
    net, output = classifier(train, "Softmax")
    options = Options(keep_head=True, unlabelled=train, alpha=0.2, preprocess="inception")
    with open_job(net.save(output, tmp_path / "mine.onnx"), None, options) as job:
        choice = make_plan(job).choice
    assert choice.rows.tolist() == list(range(300))
    assert choice.exits[-1] == choice.reference == job.task.given[0]
    np.testing.assert_array_equal(choice.evidence.reference, job.split.labels)


def test_named_exits_take_the_precision_that_is_asked_for(train, tmp_path, caplog):
    net, output = classifier(train, "Softmax")
    file = net.save(output, tmp_path / "mine.onnx")
    options = {"keep_head": True, "unlabelled": train, "preprocess": "inception", "alpha": 0.08}
    stages = export(file, None, tmp_path / "out", exits="down,block2", precision="int8", **options)
    assert [stage.precision for stage in stages] == ["int8", "int8", "fp32"]
    export(file, None, tmp_path / "out", exits="last", precision="int8", **options)
    assert "No stage is in INT8" in caplog.text
