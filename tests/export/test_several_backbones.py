"""Models of two backbones that differ in size, channel order, layout and normalisation."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace

import graph_checks as checks
import offramp
import tiny
from imagined import timed_by_work
from offramp.cascade import Cascade
from offramp.devices.choosing import Device
from offramp.devices.cuda.executor import BufferExecutor
from offramp.devices.profiles import profile_kit, read_profile, write_profile
from offramp.errors import OfframpError, UsageError
from offramp.format.folder import stage_path
from offramp.format.stage_files import read_stage, write_stage
from offramp.images.reading import read_image
from offramp.ray_data import Predictor
from offramp.server.batching import Batcher
from offramp_calibrate.recalibration import calibrate
from offramp_export import export
from offramp_export.backbones.sources import load_backbone, load_backbones
from offramp_export.packing import pack
from offramp_export.write.kit import write_kit

EXITS = "small:stem@32,small:last@32,tiny:down@48,tiny:last"
OPTIONS = {"preprocess": ["caffe", "inception"], "device": "cpu", "alpha": 0.04}


@pytest.fixture(scope="module")
def backbones(tmp_path_factory, backbone_file):
    net = tiny.Net(("batch", 64, 64, 3), seed=3)
    x = net.op("Transpose", net.op("Div", "input", net.constant(100)), perm=[0, 3, 1, 2])
    output = net.down(net.down(x, 3, 16, "stem"), 16, 16, "end")
    return [net.save(output, tmp_path_factory.mktemp("small") / "small.onnx"), backbone_file]


@pytest.fixture(scope="module")
def mixed(backbones, train, tmp_path_factory):
    out = tmp_path_factory.mktemp("mixed") / "model"
    export(backbones, train, out, exits=EXITS, precision="fp32", **OPTIONS)
    pixels = [read_image(path, None) for path in train.glob("*/*")]
    outputs = list(offramp.load(out, "cpu").every_stage(pixels))
    for number, share in ((1, 0.7), (2, 0.5), (3, 0.3)):  # so that every stage answers some
        graph, info = read_stage(stage_path(out, number))
        threshold = float(np.quantile(outputs[number - 1].confidence, share))
        write_stage(stage_path(out, number), graph, replace(info, threshold=threshold))
    return offramp.load(out, "cpu")


@pytest.fixture(scope="module")
def images(held_out_paths):
    return [read_image(path, None) for path in held_out_paths]


def answers(predictions):
    return [(each.label, each.exit) for each in predictions]


def test_each_lane_prepares_the_one_image_in_its_own_way(mixed, backbones, images):
    assert [stage.exit for stage in mixed.stages] == [
        *("small:stem@32", "small:end@32", "tiny:down@48", "tiny:block3@96")
    ]
    assert [stage.preprocessing.colours for stage in mixed.stages] == ["bgr", "bgr", "rgb", "rgb"]
    assert (mixed.recipe.size, mixed.stages[0].origin.backbone) == (
        (96, 96),
        "small.onnx, tiny.onnx",
    )
    pixels = images[0].reshape(32, 3, 32, 3, 3).mean((1, 3))
    given = (pixels[np.newaxis, ..., ::-1] - (103.939, 116.779, 123.68)).astype("f")
    expected = checks.run(load_backbone(backbones[0]).model, given, ["stem"])[0].transpose(
        0, 2, 3, 1
    )
    np.testing.assert_allclose(next(mixed.every_stage(images[:1])).activation, expected, atol=1e-4)


def test_it_is_accurate_and_both_backbones_answer(mixed, images, held_out_paths):
    labels, exits = zip(*answers(mixed.predict_many(images)), strict=True)
    assert np.mean(np.equal(labels, [path.parent.name for path in held_out_paths])) > 0.8
    assert min(exits) <= 2 < max(exits)


def test_every_interface_gives_the_chains_answers(mixed, images, tmp_path):
    expected = answers(map(mixed.predict, images))
    session = onnxruntime.InferenceSession(pack(mixed.folder, tmp_path / "packed.onnx"))
    packed = (session.run(["label", "exit"], {"image": image[np.newaxis]}) for image in images)
    assert [(mixed.classes[label.item()], exit.item()) for label, exit in packed] == expected

    batch = Predictor(str(mixed.folder), column="image")({"image": np.stack(images)})
    assert list(zip(batch["label"].to_pylist(), batch["exit"].to_pylist(), strict=True)) == expected

    paths = [stage_path(mixed.folder, stage.stage) for stage in mixed.stages]
    as_on_a_gpu = Cascade(BufferExecutor(paths, Device("cpu", 1, 8), [1, 8]), mixed.stages, 8)
    found = sorted(as_on_a_gpu.run({row: image} for row, image in enumerate(images)))
    assert answers(map(mixed.describe, found)) == expected

    with Batcher(mixed, 10**6, lambda size: None) as served:
        waiting = [served.submit(image) for image in images]
    assert answers(mixed.describe(each.result()) for each in waiting) == expected


def test_it_calibrates_and_reports(mixed, held_out, cli, tmp_path):
    copy = shutil.copytree(mixed.folder, tmp_path / "model")
    assert calibrate(copy, alpha=0.1, data=held_out)[0].loss_bound <= 0.1
    status, *_ = cli("evaluate", copy, "--data", held_out, "--report", tmp_path / "report.html")
    assert status == 0
    assert "small:stem@32" in (tmp_path / "report.html").read_text("utf-8")


def test_it_rejects(backbones, train, images, tmp_path):
    export(backbones, train, tmp_path / "out", exits=EXITS, reject=True, **OPTIONS)
    model = offramp.load(tmp_path / "out", "cpu")
    assert model.predict(np.full((96, 96, 3), (255, 0, 0), np.uint8)).label is None
    assert np.mean([each.label is None for each in model.predict_many(images)]) < 0.15


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """It sees only the mean colour, which says nothing of the class."""
    net = tiny.Net()
    x = net.op("AveragePool", "input", kernel_shape=[32, 32], strides=[32, 32])
    return net.save(net.down(x, 3, 8), tmp_path_factory.mktemp("blind") / "blind.onnx")


@pytest.mark.parametrize("order", [1, -1])
def test_the_reference_is_the_best_of_all_and_a_useless_backbone_is_left_out(
    blind, backbone_file, train, tmp_path, order
):
    given = [blind, backbone_file][::order]
    stages = export(given, train, tmp_path / "out", preprocess="inception", alpha=0.04)
    assert stages[0].origin.reference.startswith("tiny:")
    assert stages[0].origin.backbone == "tiny.onnx"


@pytest.fixture(scope="module")
def profile(backbones, tmp_path_factory):
    """Of a machine on which time follows work, and the second backbone is 20 times as slow."""
    folder = tmp_path_factory.mktemp("profile")
    write_kit(load_backbones(list(map(str, backbones)), [None, None], None), folder / "kit")

    def whole_time(lane):
        whole = (lane.size[0] / 96) ** 2 * (1 if lane.backbone == "small.onnx" else 20)
        return whole / (2 if lane.precision == "int8" else 1)

    timed = profile_kit(folder / "kit", Device("cpu", 1, 1))
    write_profile(folder / "pi.json", timed_by_work(timed, whole_time))
    return folder / "pi.json"


def test_a_profile_of_both_puts_the_small_one_first(backbones, train, profile, cli, tmp_path):
    given = [x for each in backbones for x in ("--backbone", each)]
    settings = ["--preprocess", "caffe", "--preprocess", "inception", "--alpha", 0.04]
    files = ["--data", train, "--out", tmp_path / "out", "--profile", profile]
    status, output, _ = cli("export", *given, *settings, *files)
    stages = json.loads(cli("inspect", tmp_path / "out", "--json")[1])["stages"]
    assert (status, stages[0]["exit"].partition(":")[0]) == (0, "small")
    for row in (
        "--alpha 0.02 ",
        "--alpha 0.04 (this model)",
        "reference in FP32",
        "reference in INT8",
    ):
        assert row in output


def test_a_profile_that_lacks_a_backbone_is_refused(backbones, blind, train, profile, tmp_path):
    assert len({lane.architecture for lane in read_profile(profile).lanes}) == 2
    with pytest.raises(UsageError, match=r"than blind\.onnx"):
        export([backbones[0], blind], train, tmp_path / "out", profile=profile, **OPTIONS)


def test_a_limit_that_nothing_meets_is_refused_and_leaves_no_model(backbones, train, tmp_path):
    with pytest.raises(OfframpError, match=r"at most 0\.001 ms.*Raise --max-ms"):
        export(backbones, train, tmp_path / "out", max_ms=0.001, **OPTIONS)
    assert not (tmp_path / "out").exists()
    assert export(backbones, train, tmp_path / "out", max_ms=1e4, **OPTIONS)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"exits": "stem,last"}, "small:, tiny:"),
        ({"preprocess": ["unit"] * 3}, "given 3 times"),
        ({"method": "paper"}, "one --backbone"),
        ({"max_ms": 0}, "above 0"),
    ],
)
def test_wrong_options_name_the_remedy(backbones, train, tmp_path, options, says):
    with pytest.raises(UsageError, match=says):
        export(backbones, train, tmp_path / "out", **{**OPTIONS, **options})


def test_with_no_backbone_it_takes_the_default_set(backbones, train, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("offramp_export.loading.DEFAULT_BACKBONES", backbones)
    assert {line.partition(":")[0] for line in cli("exits")[1].splitlines()[1:]} == {
        "small",
        "tiny",
    }
    status, _, messages = cli(
        "export", "--keep-head", "--unlabelled", train, "--out", tmp_path / "m"
    )
    assert (status, "need a --backbone" in messages) == (2, True)


def test_a_larger_backbone_may_not_change_what_a_kept_classifier_sees(
    backbone_file, train, tmp_path
):
    net = tiny.Net(("batch", 3, 64, 64))
    given = [backbone_file, net.save(net.dense(tiny.resnet(net), 32, 3), tmp_path / "mine.onnx")]
    with pytest.raises(UsageError, match=r"tiny\.onnx takes larger.*at most 64x64"):
        export(given, train, tmp_path / "out", keep_head=True, fit="squash", **OPTIONS)


def test_the_menus_reference_is_the_same_whatever_the_model_is_held_against(
    backbone_file, train, tmp_path
):
    def menu(alpha):
        settings = {"preprocess": "inception", "precision": "int8", "exits": "block1,last"}
        origin = export(backbone_file, train, tmp_path / "out", alpha=alpha, **settings)[0].origin
        assert all(row.mean_milliseconds <= row.worst_milliseconds for row in origin.menu)
        return origin.reference[-5:-1], [x.accuracy for x in origin.menu if "reference" in x.name]

    (strict, accuracies), (loose, expected) = menu(0.005), menu(0.2)
    assert (strict, loose) == ("int8", "fp32")
    assert accuracies == pytest.approx(expected, abs=0.011)  # only one of them tunes INT8's head
