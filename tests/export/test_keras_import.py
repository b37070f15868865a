import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import graph_checks as checks
from offramp.errors import BackboneError
from offramp_export.backbones.keras_source import converting, loading
from offramp_export.backbones.sources import (
    DEFAULT_BACKBONES,
    load_backbone,
    load_backbones,
)
from offramp_export.cache import Cache
from offramp_export.plan.candidates import smaller_lanes

# isort: split
# The package above chooses Keras's backend and quietens TensorFlow.
import keras
import tensorflow as tf
from keras import layers

IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "bgr": False}
CAFFE = {"mean": [103.939, 116.779, 123.68], "std": [1, 1, 1], "bgr": True}


def convert(*arguments, **options):
    """As a saved conversion holds it."""
    with tempfile.TemporaryDirectory() as folder:
        converting.convert(*arguments, **options).save(Path(folder, "converted.onnx"))
        return onnx.load(Path(folder, "converted.onnx"))


@pytest.fixture(autouse=True)
def seed():
    keras.utils.set_random_seed(0)


@pytest.fixture
def converted(tmp_path):
    def save_and_convert(model, name="model.keras", **options):
        model.save(tmp_path / name)
        return convert(str(tmp_path / name), **options)

    return save_and_convert


def randomised(model):
    """Fresh biases and batch norms do nothing, so they would hide a wrong fold."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    return model


def residual_network(size=(16, 16)):
    images = keras.Input((*size, 3))
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="conv")(images)
    x = layers.Conv2D(16, 3, padding="same", activation="relu", name="conv_1")(x)
    y = layers.Conv2D(16, 3, padding="same", name="inner")(x)
    y = layers.BatchNormalization(name="inner_bn")(y)
    x = layers.Add(name="add")([x, y])
    x = layers.Conv2D(8, 3, strides=2, padding="same", name="down")(x)
    return randomised(keras.Model(images, x, name="backbone"))


def sequential(*stack, shape=(12, 20, 3)):
    return randomised(keras.Sequential([keras.Input(shape), *stack]))


def pictures(height, width, channels=3):
    return np.random.default_rng(1).normal(size=(3, height, width, channels)).astype(np.float32)


def notes(graph):
    return {p.key.removeprefix("offramp."): json.loads(p.value) for p in graph.metadata_props}


def operators(graph):
    return Counter(node.op_type for node in graph.graph.node)


def input_shape(graph):
    return [axis.dim_value or None for axis in graph.graph.input[0].type.tensor_type.shape.dim]


def run(graph, images, tensors=()):
    probe = onnx.ModelProto()
    probe.CopyFrom(graph)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(tensors))
    return ort.InferenceSession(probe.SerializeToString()).run(list(tensors), {"images": images})


def assert_close(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * abs(expected).max())


def assert_layers_match(graph, model, images):
    tensors = notes(graph)["layers"]
    named = [layer for layer in model.layers if tensors.get(layer.name)]
    expected = keras.Model(model.inputs[0], [layer.output for layer in named])(images)
    actual = run(graph, images, [tensors[layer.name] for layer in named])
    for ours, theirs in zip(actual, keras.tree.flatten(expected), strict=True):
        assert_close(np.moveaxis(ours, 1, -1), theirs)


@pytest.mark.parametrize(("size", "name"), [((16, 16), "model.keras"), ((12, 20), "model.h5")])
def test_layers_are_named_channels_first_tensors(converted, size, name):
    model = residual_network(size)
    graph = converted(model, name)
    onnx.checker.check_model(graph, full_check=True)
    assert (graph.ir_version, [(o.domain, o.version) for o in graph.opset_import]) == (
        8,
        [("", 18)],
    )
    assert operators(graph) == {"Transpose": 2, "Conv": 4, "Relu": 2, "Add": 1}
    assert notes(graph).keys() == {"layers", "input_size"}
    assert notes(graph)["input_size"] == list(size)
    assert [(layer, bool(tensor)) for layer, tensor in notes(graph)["layers"].items()] == [
        ("conv", True),
        ("conv_1", True),
        ("inner", False),  # folded with its batch norm
        ("inner_bn", True),
        ("add", True),
        ("down", True),
    ]
    assert_layers_match(graph, model, pictures(*size))


def test_other_sizes_match_keras(converted):
    model = residual_network()
    graph = converted(model)
    assert input_shape(graph) == [None, None, None, 3]
    for size in (9, 9), (10, 7):  # "same" pads odd and even sizes differently
        smaller = residual_network(size)
        smaller.set_weights(model.get_weights())
        assert_close(run(graph, pictures(*size))[0], smaller(pictures(*size)))


def test_backbone_nested_in_a_mixed_precision_classifier(converted):
    backbone = residual_network()
    model = sequential(
        keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.2)]),
        layers.Rescaling(0.5, -1),
        backbone,
        layers.GlobalAveragePooling2D(),
        layers.Dropout(0.5),
        layers.Dense(5, activation="softmax", name="conv", dtype="mixed_float16"),
        shape=(16, 16, 3),
    )
    graph, images = converted(model), pictures(16, 16)
    model.layers[-1].dtype_policy = "float32"
    assert_close(*run(graph, images), model(images, training=False))
    assert operators(graph)["Transpose"] == 1
    tensors = notes(graph)["layers"]
    assert tensors["backbone"] == tensors["down"]
    assert tensors["conv#2"] == graph.graph.output[0].name
    first = backbone.get_layer("conv")(images * 0.5 - 1)
    assert_close(np.moveaxis(run(graph, images, [tensors["conv"]])[0], 1, -1), first)


def test_modern_blocks_stay_channels_first(converted):
    images = keras.Input((12, 20, 3))
    x = layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6])(images)
    x = layers.Conv2D(4, 3)(layers.ZeroPadding2D(((0, 1), (2, 1)))(x))
    x = layers.MaxPooling2D(3, 1)(layers.ZeroPadding2D()(x - 3))  # zeros win at the border
    x = layers.Conv2D(8, 3, groups=2, padding="same", activation="gelu")(x)
    x = layers.Dense(8)(layers.LayerNormalization()(x))
    x = layers.DepthwiseConv2D(3, padding="same", activation="hard_swish")(x)
    x = layers.Conv2D(8, 3, dilation_rate=2, padding="same", activation="swish")(x)
    gate = layers.Dense(8, activation="sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = layers.Multiply()([x, layers.Reshape((1, 1, 8))(gate)])
    x = layers.Concatenate()([x, layers.AveragePooling2D(3, 1, padding="same")(x)])
    x = layers.SeparableConv2D(4, 2, padding="same")(layers.Cropping2D(((1, 0), (0, 2)))(x))
    model = randomised(keras.Model(images, x))
    graph = converted(model)
    assert operators(graph)["Transpose"] == 2
    assert input_shape(graph) == [None, None, None, 3]
    assert_layers_match(graph, model, pictures(12, 20))


def test_flattening_classifier_keeps_its_early_layers_free(converted):
    model = sequential(layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(2), shape=(8, 10, 1))
    graph = converted(model)
    assert input_shape(graph) == [None, None, None, 1]
    assert_close(run(graph, pictures(8, 10, 1))[0], model(pictures(8, 10, 1)))


def test_layer_that_needs_its_size_fixes_the_input(converted):
    @keras.saving.register_keras_serializable()
    class LeftHalf(layers.Layer):
        def call(self, x):
            return x[:, :, : x.shape[2] // 2]

    model = sequential(layers.Conv2D(4, 3), LeftHalf())
    graph = converted(model)
    assert input_shape(graph) == [None, 12, 20, 3]
    assert_close(run(graph, pictures(12, 20))[0], model(pictures(12, 20)))


def test_size_is_noted_only_when_known(converted):
    model = sequential(layers.Conv2D(4, 3), shape=(None, None, 3))
    assert "input_size" not in notes(converted(model))
    assert notes(converted(model, input_size=(10, 14)))["input_size"] == [10, 14]


def test_saved_model(tmp_path):
    def classifier(size):
        backbone = residual_network(size)
        x = layers.Conv2D(8, 3, groups=2, activation="relu", name="grouped")(backbone.output)
        x = layers.Dense(2, name="scores")(layers.GlobalAveragePooling2D(name="pool")(x))
        return keras.Model(backbone.input, x)

    model, smaller = classifier((12, 20)), classifier((9, 9))
    smaller.set_weights(model.get_weights())
    model.export(tmp_path, verbose=False)
    graph = convert(str(tmp_path))
    assert notes(graph)["input_size"] == [12, 20]
    assert operators(graph)["Transpose"] == 1
    named = [layer for layer, tensor in notes(graph)["layers"].items() if tensor]
    assert named == ["conv", "conv_1", "inner_bn", "add", "down", "grouped", "pool", "scores"]
    assert_layers_match(graph, model, pictures(12, 20))
    assert_layers_match(graph, smaller, pictures(9, 9))


def test_unconvertible_operator_is_named_with_its_layer(converted):
    @keras.saving.register_keras_serializable()
    class LogGamma(layers.Layer):
        def call(self, x):
            return tf.math.lgamma(x) + 1

    model = sequential(layers.Conv2D(4, 3), LogGamma(name="odd"), layers.Conv2D(4, 3))
    with pytest.raises(BackboneError, match="operator Lgamma in layer 'odd'"):
        converted(model)


def test_wrong_conversion_is_caught(converted, monkeypatch):
    def spoil(graph):
        next(node for node in graph if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setattr(converting, "fold", spoil)
    with pytest.raises(BackboneError, match="differ from the original's"):
        converted(sequential(layers.Conv2D(4, 3, activation="relu")))


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_lambda_layers_are_not_run(tmp_path, capsys, name):
    sequential(layers.Lambda(lambda x: print("ran") or x)).save(tmp_path / name)
    capsys.readouterr()
    with pytest.raises(BackboneError, match="holds Python code, such as a Lambda"):
        convert(str(tmp_path / name))
    assert "ran" not in "".join(capsys.readouterr()).split()


def test_unusable_files(tmp_path, converted):
    (tmp_path / "junk.h5").write_text("junk")
    for path in tmp_path / "junk.h5", tmp_path / "absent.keras", tmp_path:
        with pytest.raises(BackboneError, match=path.name):
            convert(str(path))
    images = keras.Input((8, 8, 3))
    with pytest.raises(BackboneError, match="has 2 outputs"):
        converted(keras.Model(images, [layers.ReLU()(images), layers.ELU()(images)]))
    with pytest.raises(BackboneError, match="batch × height × width × channels"):
        converted(sequential(layers.Dense(2), shape=(5,)))
    with pytest.raises(BackboneError, match="--input-size"):
        converted(sequential(layers.Flatten(), layers.Dense(2)), input_size=(8, 8))


def test_misspelt_application_gets_the_nearest():
    with pytest.raises(BackboneError, match="nearest are InceptionResNetV2,"):
        convert("keras:inceptionresnet2")


def test_failed_download(monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no route to host")

    monkeypatch.setattr("keras.src.utils.file_utils.get_file", offline)
    with pytest.raises(BackboneError, match="Cannot load keras:VGG16: no route to host"):
        convert("keras:VGG16", (32, 32))


def test_application_brings_its_size_and_normalisation(monkeypatch):
    def tiny(weights, include_top=True, input_shape=(16, 12, 3)):
        return sequential(layers.Conv2D(4, 3), shape=input_shape)

    tiny.__module__ = keras.applications.ResNet50.__module__
    monkeypatch.setattr(keras.applications, "ResNet50", tiny)
    found = notes(convert("keras:ResNet50"))
    assert (found["input_size"], found["normalisation"]) == ([16, 12], CAFFE)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("densenet", IMAGENET),
        ("inception_resnet_v2", {"mean": [127.5] * 3, "std": [127.5] * 3, "bgr": False}),
        ("efficientnet", {"mean": [0] * 3, "std": [1] * 3, "bgr": False}),
    ],
)
def test_normalisation_is_measured(family, expected):
    preprocess = getattr(keras.applications, family).preprocess_input
    assert loading.measure_normalisation(preprocess) == expected


def test_conversion_is_silent(tmp_path):
    sequential(layers.Conv2D(4, 3), layers.Conv2D(4, 3, groups=2)).save(tmp_path / "model.keras")
    script = "from offramp_export.backbones.keras_source import convert; convert('model.keras')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("application", "layer"),
    [
        ("InceptionResNetV2", "block17_17_ac"),
        ("ResNet50V2", "conv4_block6_out"),
        ("EfficientNetB0", "block6b_add"),
        ("MobileNetV3Small", "expanded_conv_2_add"),
        ("ConvNeXtTiny", "convnext_tiny_downsampling_block_1"),
    ],
)
def test_full_size_applications(converted, application, layer):
    build = getattr(keras.applications, application)
    model = build(weights=None, include_top=False, input_shape=(96, 96, 3))
    graph = converted(model)
    assert notes(graph)["layers"][layer]
    assert operators(graph)["Transpose"] == 2
    assert input_shape(graph) == [None, None, None, 3]
    assert_layers_match(graph, model, pictures(96, 96))


@pytest.mark.slow
def test_preset():
    graph = convert("hf://timm/resnet18.a1_in1k")
    assert (notes(graph)["input_size"], notes(graph)["normalisation"]) == ([224, 224], IMAGENET)
    assert operators(graph) == {"Transpose": 2, "Conv": 20, "Relu": 17, "Add": 8, "MaxPool": 1}


def test_what_tensorflow_spells_out_becomes_fast_operators_again(tmp_path):
    images = keras.Input((16, 16, 3))
    x = layers.Conv2D(8, 4, strides=4, activation="hard_silu")(images)
    x = layers.Reshape((16, 8))(x)
    normed = layers.LayerNormalization()(x)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 4)(normed, normed)])
    x = layers.Add()([x, layers.Dense(8)(layers.Dense(12, activation="gelu")(x))])
    model = randomised(keras.Model(images, x))
    model.save(tmp_path / "model.keras")
    backbone, given = load_backbone(tmp_path / "model.keras"), pictures(16, 16)
    assert_close(checks.run(backbone.model, given)[0], model(given))
    found = checks.operators(backbone.model)
    assert (found["HardSigmoid"], found["LayerNormalization"], found["Div"]) == (1, 1, 1)
    assert found.keys().isdisjoint(["Clip", "Einsum", "Neg", "ReduceMean"])


def test_unnamed_layers_have_the_same_names_whatever_was_loaded_before(monkeypatch):
    def build(**_):
        return sequential(layers.Conv2D(4, 3), layers.ReLU())

    monkeypatch.setattr(loading, "_application", lambda *_: loading._keras_network(build(), None))
    first, second = (list(load_backbone("keras:Any").layers) for _ in range(2))
    assert first == second == ["conv2d", "re_lu"]


@pytest.mark.slow
def test_the_default_backbones_bring_their_preprocessing_and_run_small(tmp_path):
    cache = Cache(tmp_path)
    for backbone in load_backbones(DEFAULT_BACKBONES, [None] * len(DEFAULT_BACKBONES), cache):
        assert (backbone.size, backbone.normalisation) == ((224, 224), IMAGENET)
        assert [lane.cuts for lane in smaller_lanes(backbone, 64)] == [backbone.cuts] * 4


def test_tensorflow_is_kept_off_the_gpu(monkeypatch):
    hidden = []
    monkeypatch.setattr("tensorflow.config.set_visible_devices", lambda *x: hidden.append(x))
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    importlib.reload(sys.modules["offramp_export.backbones.keras_source"])
    assert (hidden, os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]) == ([([], "GPU")], "true")


def test_a_layer_norm_as_earlier_keras_spelt_it_is_fused_too(tmp_path):
    """SavedModels keep the operators of the Keras that wrote them."""

    class EarlierNorm(layers.LayerNormalization):
        def call(self, x):
            mean, variance = keras.ops.moments(x, [-1], keepdims=True)
            factor = keras.ops.rsqrt(variance + self.epsilon) * self.gamma
            return x * factor + (-mean * factor + self.beta)

    images = keras.Input((16, 16, 3))
    tokens = layers.Reshape((16, 8))(layers.Conv2D(8, 4, strides=4)(images))
    model = randomised(keras.Model(images, layers.Dense(4)(EarlierNorm()(tokens))))
    model.export(tmp_path / "saved", verbose=False)
    backbone, given = load_backbone(tmp_path / "saved"), pictures(16, 16)
    assert_close(checks.run(backbone.model, given)[0], model(given))
    assert checks.operators(backbone.model)["LayerNormalization"] == 1
