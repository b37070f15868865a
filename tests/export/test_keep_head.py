import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

import offramp
import tiny
from offramp.errors import BackboneError, DataError, UsageError
from offramp.images.reading import read_image
from offramp_export import export
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, open_job

AS_TRAINED = {"preprocess": "inception", "fit": "squash"}


def outputs(model, paths):
    pixels = np.stack([read_image(path, None) for path in paths]).transpose(0, 3, 1, 2)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"input": pixels.astype(np.float32) / 127.5 - 1})[0]


def classifier(train, ending):
    """A trained network. It has a fourth class that no picture shows, or else one sigmoid."""
    net, paths = tiny.Net(), sorted(train.glob("*/*"))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", tiny.resnet(net)))
    features, labels = outputs(net.model(pooled), paths), np.repeat([0, 1, 2], 100)
    fit = LogisticRegression(alpha=0.1, max_iter=2000).fit(
        features, labels == 1 if ending == "Sigmoid" else labels
    )
    weights, bias = fit.coef_, fit.intercept_
    if ending != "Sigmoid":
        weights, bias = np.vstack([weights, 0 * weights[0]]), np.append(bias, [-50])
    logits = net.op("Gemm", pooled, net.constant(weights), net.constant(bias), transB=1)
    return net, net.op(ending, logits)


@pytest.mark.parametrize("ending", ["Identity", "Softmax", "Sigmoid"])
def test_it_gives_the_classifiers_answers_without_labels(train, held_out_paths, tmp_path, ending):
    net, output = classifier(train, ending)
    file = net.save(output, tmp_path / "mine.onnx")
    options = {"exits": "block1@64,block2,last", "alpha": 0.08, **AS_TRAINED}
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
    options = {"keep_head": True, "classes": names, "alpha": 0.08, **AS_TRAINED}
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
    options = Options(keep_head=True, unlabelled=train, alpha=0.2, **AS_TRAINED)
    with open_job(net.save(output, tmp_path / "mine.onnx"), None, options) as job:
        choice = make_plan(job).choice
    assert choice.rows.tolist() == list(range(300))
    assert choice.exits[-1] == choice.reference == job.task.classifier
    np.testing.assert_array_equal(choice.evidence.reference, job.split.labels)


def test_named_exits_take_the_precision_that_is_asked_for(train, tmp_path, caplog):
    net, output = classifier(train, "Softmax")
    file = net.save(output, tmp_path / "mine.onnx")
    options = {"keep_head": True, "unlabelled": train, **AS_TRAINED, "alpha": 0.08}
    stages = export(file, None, tmp_path / "out", exits="down,block2", precision="int8", **options)
    assert [stage.precision for stage in stages] == ["int8", "int8", "fp32"]
    export(file, None, tmp_path / "out", exits="last", precision="int8", **options)
    assert "No stage is in INT8" in caplog.text


@pytest.fixture(scope="module")
def mine(train, tmp_path_factory):
    net, output = classifier(train, "Softmax")
    return net.save(output, tmp_path_factory.mktemp("mine") / "mine.onnx"), net.model(output)


def test_a_files_fit_is_asked_for(mine, train, tmp_path):
    with pytest.raises(UsageError, match=r"--fit.*--crop-fraction"):
        export(mine[0], None, tmp_path / "out", keep_head=True, unlabelled=train, preprocess="unit")


def test_resize_then_crop_holds_in_every_interface(mine, train, held_out_paths, tmp_path, cli):
    options = {"crop_fraction": 0.75, "interpolation": "bilinear", "preprocess": "inception"}
    export(
        mine[0], None, tmp_path / "out", keep_head=True, unlabelled=train, exits="last", **options
    )
    assert cli("pack", tmp_path / "out", "--out", tmp_path / "packed.onnx")[0] == 0
    model = offramp.load(tmp_path / "out", "cpu")
    packed = onnxruntime.InferenceSession(tmp_path / "packed.onnx")
    for size, resized, corner in [
        ((96, 96), (128, 128), (16, 16)),
        ((301, 200), (192, 128), (48, 16)),
        ((70, 99), (128, 181), (16, 42)),
    ]:
        picture = Image.open(held_out_paths[0]).resize(size)
        box = (*corner, corner[0] + 96, corner[1] + 96)
        wanted = picture.resize(resized, Image.Resampling.BILINEAR).crop(box)
        np.testing.assert_array_equal(model.recipe.read(np.asarray(picture)), wanted)
        (own,) = outputs(mine[1], [wanted])
        assert model.predict(picture).probability == pytest.approx(own.max(), abs=1e-4)
        given = packed.run(["probabilities"], {"image": np.asarray(picture)[np.newaxis]})[0][0]
        np.testing.assert_allclose(given, own, atol=0.03)


def test_with_labels_its_accuracy_is_promised(mine, held_out, held_out_paths, tmp_path, cli):
    data = tiny.write_pictures(tmp_path / "data", each=60, seed=5)
    (tmp_path / "names.txt").write_text("\n".join([*tiny.CLASSES, "unseen"]))
    status, printed, _ = cli(
        "export", "--backbone", mine[0], "--data", data, "--out", tmp_path / "out", "--keep-head",
        "--classes", tmp_path / "names.txt", "--preprocess", "inception", "--fit", "squash",
        "--alpha", 0.08, "--device", "cpu",
    )  # fmt: skip
    own = np.mean(outputs(mine[1], sorted(data.glob("*/*"))).argmax(1) == np.repeat([0, 1, 2], 60))
    assert status == 0 and f"Your classifier's accuracy: {own:.2%}" in printed
    model = offramp.load(tmp_path / "out", "cpu")
    assert model.classes == (*tiny.CLASSES, "unseen") and model.stages[-1].exit == "classifier@96"
    right = [model.predict(path).label == path.parent.name for path in held_out_paths]
    assert np.mean(right) > own - 0.12
    assert cli("calibrate", tmp_path / "out", "--data", held_out)[0] == 0


def test_labels_that_flatter_it_or_are_not_its_own_are_pointed_out(mine, train, tmp_path, caplog):
    paths = sorted(train.glob("*/*"))
    rows = (f"{x},{y}" for x, y in zip(paths, outputs(mine[1], paths).argmax(1), strict=True))
    (tmp_path / "own.csv").write_text("\n".join(["path,label", *rows]))
    for data, remark in ((tmp_path / "own.csv", "they flatter it"), (train, "labels are not used")):
        export(mine[0], data, tmp_path / "out", keep_head=True, exits="last", **AS_TRAINED)
        assert remark in caplog.text


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_its_own_head_runs_on_faster_features(mine, train, precision):
    options = Options(keep_head=True, unlabelled=train, device="cpu", **AS_TRAINED)
    with open_job(mine[0], None, options) as job:
        twin = job.task.classifier.in_precision(precision)
        answers = job.features.of(twin, job.split.pictures).argmax(axis=1)
    assert np.mean(answers == job.split.labels) > 0.9
