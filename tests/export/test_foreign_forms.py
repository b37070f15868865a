"""Files as other converters and older libraries write them."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import graph_checks as checks
import tiny
from offramp.errors import BackboneError, OfframpError, UsageError
from offramp_export.backbones.classifier import class_names, classifier_cut
from offramp_export.backbones.processors import read_processor
from offramp_export.backbones.sources import load_backbone


def names_of(backbone):
    return class_names(backbone, classifier_cut(backbone)[0], None)


def test_core_mls_scaler_and_labels(tmp_path):
    net = tiny.Net((1, 3, 32, 32))
    scaled = net.op("ImageScaler", "input", scale=0.5, bias=[-1.0, -2.0, -3.0])
    scores = net.op("Softmax", net.dense(net.down(scaled, 3, 8), 8, 3))
    ml = {"domain": "ai.onnx.ml"}
    net.op("ZipMap", scores, name="loss", classlabels_strings=["a", "b", "c"], **ml)
    model = net.model("loss", opset=7)
    by_name = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    model.graph.output[0].type.CopyFrom(helper.make_sequence_type_proto(by_name))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    notes = {"Image.BitmapPixelFormat": "Bgr8", "Image.NominalPixelRange": "NominalRange_0_255"}
    helper.set_model_props(model, notes)
    onnx.save(model, tmp_path / "net.onnx")

    backbone, plain = load_backbone(tmp_path / "net.onnx"), tiny.Net((1, 3, 32, 32))
    assert names_of(backbone) == ("a", "b", "c") and backbone.normalisation["bgr"]
    expected = plain.model(plain.op("Softmax", plain.dense(plain.down("input", 3, 8), 8, 3)))
    image = np.random.default_rng(0).normal(size=(1, 3, 32, 32)).astype("f")
    shifted = image / 2 - np.float32([1, 2, 3]).reshape(3, 1, 1)
    assert checks.error(checks.run(backbone.model, image), checks.run(expected, shifted)) < 1e-4


@pytest.mark.parametrize(
    ("notes", "names"),
    [
        ({"names": "{0: 'ant', 1: 'bee', 2: 'fly'}"}, ("ant", "bee", "fly")),
        ({"id2label": '{"2": "fly", "0": "ant", "1": "bee"}'}, ("ant", "bee", "fly")),
        ({"classes": '["ant", "bee"]'}, None),
        ({"names": "__import__('os')"}, None),
    ],
)
def test_class_names_come_from_the_metadata(tmp_path, notes, names):
    net = tiny.Net()
    model = net.model(net.dense(tiny.resnet(net), 32, 3))
    helper.set_model_props(model, notes)
    onnx.save(model, tmp_path / "net.onnx")
    assert names_of(load_backbone(tmp_path / "net.onnx")) == names


def test_pytorchs_long_names_are_shortened_and_still_accepted(tmp_path):
    net, x, long = tiny.Net(), "input", "/layer3/layer3.{}/act3/Relu"
    for block, width in enumerate((3, 8)):
        x = net.down(x, width, 8, name=f"{long.format(block)}_output_0")
        net.nodes[-1].name = long.format(block)
    backbone = load_backbone(net.save(x, tmp_path / "net.onnx"))
    assert [cut.name for cut in backbone.cuts if cut.ends_block] == ["layer3.0", "layer3.1"]
    assert backbone.cut(x) == backbone.cut(long.format(1)) == backbone.cut("layer3")


@pytest.mark.parametrize("flat", [(-1, 16 * 48 * 48), (-1, 16, 48 * 48), (-1, 48)])
def test_a_reshape_in_the_middle_is_no_classifier(tmp_path, flat):
    net = tiny.Net()
    x = net.op("Reshape", net.down("input", 3, 16), net.constant(flat, np.int64))
    x = net.op("Reshape", net.op("Tanh", x), net.constant([-1, 16, 48, 48], np.int64))
    scores = net.dense(net.residual(net.down(x, 16, 32), 32, "end"), 32, 3)
    backbone = load_backbone(net.save(scores, tmp_path / "net.onnx"))
    assert backbone.cuts[-1].name == "end" and backbone.cuts[0].work < 0.1


def test_any_other_object_is_refused():
    with pytest.raises(UsageError, match="not a dict"):
        load_backbone({})


def keras_net(library, nested=False):
    layers, image = library.layers, library.Input((32, 32, 3))
    x = library.applications.mobilenet_v2.preprocess_input(image)
    trunk = [layers.Conv2D(8, 3, 2, activation="relu"), layers.DepthwiseConv2D(3, padding="same")]
    x = library.Sequential(trunk)(x) if nested else trunk[1](trunk[0](x))
    x = layers.Add()([x, layers.Conv2D(8, 1)(x)])
    return library.Model(image, layers.Dense(2)(layers.GlobalAveragePooling2D()(x)))


def assert_computes(backbone, model):
    images = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("f")
    assert checks.error(checks.run(backbone.model, images)[0], np.asarray(model(images))) < 1e-3


@pytest.mark.parametrize(
    ("library", "name"), [("tf_keras", "a.h5"), ("keras", "a.h5"), ("tf_keras", "a.keras")]
)
def test_keras_files_with_arithmetic_and_nested_models(tmp_path, library, name):
    model = keras_net(pytest.importorskip(library), nested=True)
    model.save(tmp_path / name)
    assert_computes(load_backbone(tmp_path / name), model)


def edited(path, edit):
    with pytest.importorskip("h5py").File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        for layer in config["config"]["layers"]:
            edit(layer["class_name"], layer["config"])
        file.attrs["model_config"] = json.dumps(config)
    return path


def test_a_depthwise_layers_groups_are_ignored(tmp_path):
    (model := keras_net(pytest.importorskip("keras"))).save(tmp_path / "a.h5")
    edited(tmp_path / "a.h5", lambda kind, x: kind == "DepthwiseConv2D" and x.update(groups=1))
    assert_computes(load_backbone(tmp_path / "a.h5"), model)


def test_keras_2_runs_no_code_from_a_file(tmp_path):
    library = pytest.importorskip("tf_keras")
    library.Sequential([library.layers.Lambda(lambda x: x, input_shape=(8, 8, 3))]).save(
        tmp_path / "a.h5"
    )
    keras_net(library).save(tmp_path / "b.h5")
    edited(
        tmp_path / "b.h5",
        lambda kind, x: kind == "TFOpLambda" and x.update(function="io.read_file"),
    )
    for name in ("a.h5", "b.h5"):
        with pytest.raises(BackboneError, match="holds Python code"):
            load_backbone(tmp_path / name)


def test_a_keras_model_is_taken_as_it_is_and_left_so():
    model = keras_net(pytest.importorskip("keras"))
    assert_computes(load_backbone(model), model)
    assert model.input_spec is not None


def test_saved_augmentation_points_to_the_keras_file(tmp_path):
    keras = pytest.importorskip("keras")
    image = keras.Input((32, 32, 3))
    x = keras.Sequential([keras.layers.RandomFlip("horizontal")])(image)
    keras.Model(image, keras.layers.Conv2D(8, 3)(x)).export(tmp_path / "saved", verbose=False)
    with pytest.raises(BackboneError, match=r"random augmentation.*\.keras file"):
        load_backbone(tmp_path / "saved")


def test_a_missing_framework_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "offramp_export.backbones.torch_source", raising=False)
    monkeypatch.delattr("offramp_export.backbones.torch_source", raising=False)
    with pytest.raises(OfframpError, match=r"pip install '.\[torch\]'"):
        load_backbone("timm:resnet18")


@pytest.mark.parametrize(
    ("settings", "framing"),
    [
        ({"size": 224}, ("squash", 1, "bilinear")),
        ({"size": 224, "crop_pct": 0.875, "resample": 3}, ("crop", 0.875, "bicubic")),
        ({"size": {"shortest_edge": 256}, "crop_size": 224}, ("crop", 0.875, "bilinear")),
        ({"size": {"height": 256, "width": 256}, "crop_size": 224}, ("squash", 0.875, "bilinear")),
    ],
)
def test_a_transformers_processor_states_its_framing(settings, framing):
    assert read_processor(settings) == ((224, 224), None, framing)
