import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageDraw

import offramp
import tiny
from offramp.errors import DataError
from offramp.images.reading import read_image
from offramp.server import protocol
from offramp_calibrate.familiarity import early_gate, refusal_threshold
from offramp_export import export
from offramp_export.packing import pack

OPTIONS = {"exits": "down@48,block2,last", "preprocess": "inception", "precision": "fp32"}
REASON = "unlike every known class"


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    """Discs on a plain ground, which are nothing like stripes."""
    folder, random = tmp_path_factory.mktemp("discs"), np.random.default_rng(0)
    for number in range(30):
        ground, *colours = map(tuple, random.integers(0, 256, (5, 3)).tolist())
        image = Image.new("RGB", (96, 96), ground)
        for colour in colours:
            ImageDraw.Draw(image).circle(random.integers(0, 96, 2).tolist(), 20, colour)
        image.save(folder / f"{number}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def rejecting(tmp_path_factory, backbone_file, train):
    out = tmp_path_factory.mktemp("rejecting") / "model"
    export(backbone_file, train, out, reject=True, alpha=0.1, **OPTIONS)
    return offramp.load(out, "cpu")


def test_the_threshold_refuses_no_more_than_the_share():
    values = np.random.default_rng(0).permutation(99).astype(float)
    assert refusal_threshold(values, 0.05) == 4  # the five lowest of 99 + 1
    assert refusal_threshold(values, 0.009) == -np.inf


def test_an_early_exit_holds_back_every_kind_of_stranger():
    known = np.arange(99.0)
    assert early_gate(known, [np.array([70, 3, 2]), np.array([80, 1]), known[:0]], 0.05) == 80
    assert early_gate(known, [np.array([1, 2])], 0.05) == 4


def test_strangers_go_on_to_the_last_exit_and_are_rejected(rejecting, strangers, held_out_paths):
    known = list(rejecting.predict_many(held_out_paths))
    assert np.mean([p.label is None for p in known]) <= 0.1
    assert np.mean([p.exit < 3 for p in known]) > 0.3
    assert all(p.exit == 3 for p in known if p.label is None)
    expected = offramp.Prediction(exit=3, reason=REASON)
    assert [p == expected for p in rejecting.predict_many(strangers)].count(True) >= 27


def test_two_classes_reject_a_stranger_that_the_head_is_sure_of(backbone_file, strangers, tmp_path):
    data = tiny.write_pictures(tmp_path / "data", each=60, names="ab")
    export(backbone_file, data, tmp_path / "plain", alpha=0.1, **OPTIONS)
    export(backbone_file, data, tmp_path / "out", alpha=0.1, reject_share=0.1, **OPTIONS)
    assert any(p.exit < 3 for p in offramp.load(tmp_path / "plain").predict_many(strangers))
    assert (
        sum(p.label is None for p in offramp.load(tmp_path / "out").predict_many(strangers)) >= 27
    )


def test_the_papers_rule_rejects_what_passes_no_threshold(
    backbone_file, train, held_out_paths, tmp_path
):
    export(backbone_file, train, tmp_path / "out", method="paper", reject=True, **OPTIONS)
    model = offramp.load(tmp_path / "out", "cpu")
    outputs = model.every_stage([read_image(path, None) for path in held_out_paths])
    best = np.array([output.scores.max(axis=1) for output in outputs]).T
    unsure = (best <= [stage.threshold for stage in model.stages]).all(axis=1)
    assert 0 < unsure.mean() < 1
    reasons = [p.reason for p in model.predict_many(held_out_paths)]
    assert reasons == ["no exit is confident" if each else None for each in unsure]


def test_commands_print_null_and_the_reason(rejecting, strangers, cli):
    path = next(path for path in strangers if rejecting.predict(path).reason)
    status, output, _ = cli("predict", rejecting.folder, path, "--json")
    assert (status, json.loads(output)) == (
        0,
        {"path": str(path), "label": None, "probability": None, "exit": 3, "reason": REASON},
    )
    (row,) = csv.DictReader(cli("predict", rejecting.folder, path, "--csv")[1].splitlines())
    assert (row["label"], row["error"], row["reason"]) == ("", "", REASON)
    assert cli("predict", rejecting.folder, path)[1] == f"{path}\trejected: {REASON}\n"


def test_evaluate_counts_rejections_and_takes_other_classes(
    rejecting, strangers, held_out, held_out_paths, cli, tmp_path
):
    data = shutil.copytree(held_out, tmp_path / "data")
    shutil.copytree(strangers[0].parent, data / "discs")
    report = tmp_path / "report.html"
    result = json.loads(
        cli("evaluate", rejecting.folder, "--data", data, "--json", "--report", report)[1]
    )
    labels = [p.label for p in rejecting.predict_many(held_out_paths)]
    right = [label == path.parent.name for label, path in zip(labels, held_out_paths, strict=True)]
    assert (result["images"], result["strangers"]) == (120, 30)
    assert result["accuracy"] == pytest.approx(np.mean(right))
    assert result["rejected"] == pytest.approx(labels.count(None) / 120)
    assert result["strangers_rejected"] >= 0.9
    assert "30 images of other classes" in report.read_text()


def test_calibration_keeps_rejecting(rejecting, strangers, held_out, cli, tmp_path):
    folder = shutil.copytree(rejecting.folder, tmp_path / "model")
    unlabelled = strangers[0].parent  # they must not come to count as known
    arguments = ["--alpha", 0.3, "--data", held_out, "--unlabelled", unlabelled]
    assert cli("calibrate", folder, *arguments)[0] == 0
    model = offramp.load(folder)
    assert model.stages[0].estimated_rejected <= 0.05
    assert sum(p.label is None for p in model.predict_many(strangers)) >= 27


def test_the_packed_file_gives_minus_one(rejecting, strangers, held_out_paths, tmp_path):
    session = onnxruntime.InferenceSession(pack(rejecting.folder, tmp_path / "packed.onnx"))
    paths = [*strangers[:5], *held_out_paths[::12]]
    labels = [session.run(["label"], {"image": read_image(p, None)[None]})[0].item() for p in paths]
    indices = {None: -1} | {name: index for index, name in enumerate(rejecting.classes)}
    assert labels == [indices[p.label] for p in rejecting.predict_many(paths)]
    assert {-1, 0} <= set(labels)
    assert json.loads(session.get_modelmeta().custom_metadata_map["rejection_reason"]) == REASON


def test_the_inference_protocol_gives_an_empty_label():
    predictions = [offramp.Prediction("cat", 0.5, 1), offramp.Prediction(exit=2, reason=REASON)]
    request = protocol.Inference(
        [], 1, dict.fromkeys(["label", "probability", "reason"], False), None
    )
    outputs = json.loads(protocol.build_response("m", request, predictions)[0])["outputs"]
    assert [each["data"] for each in outputs] == [["cat", ""], [0.5, 0], ["", REASON]]


def test_too_few_images_for_the_share_are_refused(backbone_file, held_out, tmp_path):
    with pytest.raises(DataError, match=r"takes 199 .* there are 120"):
        export(backbone_file, held_out, tmp_path / "out", reject_share=0.005, **OPTIONS)


def test_a_searched_plan_ends_deep_enough_to_see_strangers(
    backbone_file, train, strangers, tmp_path
):
    export(backbone_file, train, tmp_path / "out", reject=True, alpha=0.05, preprocess="inception")
    model = offramp.load(tmp_path / "out")
    assert model.stages[-1].exit == "block3@96"
    assert sum(p.label is None for p in model.predict_many(strangers)) >= 24


def test_a_kept_classifier_rejects_by_what_it_sees(train, strangers, tmp_path):
    net = tiny.Net()
    pooled = net.op("Flatten", net.op("GlobalAveragePool", tiny.resnet(net)))
    images = np.stack([read_image(path, None) for path in sorted(train.glob("*/*"))[::10]])
    session = onnxruntime.InferenceSession(net.model(pooled).SerializeToString())
    (usual,) = session.run(None, {"input": images.transpose(0, 3, 1, 2).astype("f") / 127.5 - 1})
    centred = net.op("Sub", pooled, net.constant(usual.mean(axis=0)))
    logits = net.op("MatMul", centred, net.constant(net.random.normal(0, 9, (32, 3))))
    file = net.save(net.op("Softmax", logits), tmp_path / "mine.onnx")
    export(
        file,
        None,
        tmp_path / "out",
        keep_head=True,
        fit="squash",
        unlabelled=train,
        reject=True,
        alpha=0.1,
        **OPTIONS,
    )
    assert (
        sum(p.label is None for p in offramp.load(tmp_path / "out").predict_many(strangers)) >= 15
    )
