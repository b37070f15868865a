import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto

import blocks
import graph_checks as checks
import tiny
from blocks import Net, from_onnx
from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.precision.converting import to_fp16, to_int8
from offramp_export.precision.convolutions import (
    norms_as_convolutions,
    read_convolutions,
    with_convolutions,
)
from offramp_export.precision.equalising import equalise
from offramp_export.precision.network import Network
from offramp_export.precision.rounding import LEVELS, round_weights


@pytest.fixture(scope="module")
def resnet():
    return blocks.resnet()


@pytest.fixture(scope="module")
def int8(resnet):
    return checks.network(resnet, "int8")


@pytest.fixture(scope="module")
def pictures(resnet):
    random = np.random.default_rng(0)
    images = [tiny.picture(label, random, blocks.SIDE) for label in tiny.CLASSES * 4]
    return [checks.normalised(resnet, image[np.newaxis]) for image in images]


def block_ends(backbone):
    return [cut for cut in backbone.cuts if cut.ends_block]


def constants(model):
    return {name: x.const_value.numpy() for name, x in model.graph.initializers.items()}


def integer_weights(model):
    return [each for each in constants(model).values() if each.dtype == np.int8 and each.ndim > 1]


@pytest.mark.parametrize("kind", blocks.KINDS)
def test_int8_stages_run_integer_convolutions_and_hand_over_bytes(kind):
    backbone = blocks.of_kind(kind)
    network, cuts = checks.network(backbone, "int8"), block_ends(backbone)
    checks.assert_chain_equals_whole(network, cuts, tolerance=0.1)
    stages = checks.stages(network, cuts)
    for stage in stages:
        kernels = checks.kernels(stage)
        assert kernels["QLinearConv"] == checks.operators(stage)["Conv"]
        assert kernels["BatchNormalization"] == 0
        assert stage.graph.output[0].type.tensor_type.elem_type == TensorProto.UINT8
        if stage is not stages[0]:
            assert kernels["Transpose"] == 0
    images = checks.pixels(backbone)
    whole = checks.chained(checks.stages(network, cuts[-1:]), images)[-1]
    np.testing.assert_array_equal(checks.chained(stages, images)[-1], whole)


def test_int8_keeps_a_cut_that_it_would_fuse_away(resnet):
    cuts = [resnet.cuts[0], resnet.cut("block1_sum"), resnet.cut("last")]
    network, images = checks.network(resnet, "int8", cuts), checks.pixels(resnet)
    checks.assert_chain_equals_whole(network, cuts, tolerance=0.05)
    stages = checks.stages(network, cuts)
    # The sum takes the range of the ReLU that reads it, and so loses its negative values.
    (rectified,) = checks.averages(resnet, [resnet.cut("block1")], images)
    assert checks.error(checks.chained(stages, images)[1], rectified) < 0.05
    assert sum(checks.kernels(stage)["QLinearConv"] for stage in stages) == 8


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("batch", ["batch", 1])
def test_a_transformer_in_lower_precision(precision, batch):
    backbone = blocks.transformer(batch)
    network = checks.network(backbone, precision)
    checks.assert_chain_equals_whole(network, block_ends(backbone), tolerance=0.1)


def test_int8_serves_a_smaller_size_too(resnet, int8):
    images, cuts = checks.pixels(resnet), block_ends(resnet)
    got, expected = (
        checks.chained(checks.stages(network, cuts, (20, 20)), images)[-1]
        for network in (int8, checks.network(resnet))
    )
    assert checks.error(got, expected) < 0.1


@pytest.mark.parametrize("kind", ["residual", "convnext"])
def test_no_pair_of_products_can_saturate_16_bits(kind):
    weights = integer_weights(checks.network(blocks.of_kind(kind), "int8").model)
    assert len(weights) == 5
    assert 2 * 255 * max(np.abs(each.astype(int)).max() for each in weights) < 2**15


def test_the_largest_weights_on_the_brightest_image_do_not_saturate():
    net = Net()
    x = net.op("Conv", "input", net.constant(np.ones((32, 3, 3, 3))))
    backbone = net.backbone(net.op("Conv", x, net.constant(np.ones((32, 32, 3, 3)))))
    white = np.ones((1, 3, 32, 32), np.float32)
    np.testing.assert_allclose(
        checks.run(to_int8(backbone, [white]), white)[0], 27 * 288, rtol=0.01
    )


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.slow
def test_a_cpu_without_vnni_gives_the_same_bytes(resnet, int8, tmp_path):
    (stage,), images = checks.stages(int8, resnet.cuts[-1:]), checks.pixels(resnet)
    onnx.save(stage, tmp_path / "stage.onnx")
    np.save(tmp_path / "in.npy", images)
    script = (
        "import numpy, onnxruntime; session = onnxruntime.InferenceSession('stage.onnx');"
        "numpy.save('out.npy', session.run(None, {'image': numpy.load('in.npy')})[0])"
    )
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), checks.run(stage, images)[0])


@pytest.mark.parametrize("brightest", [0, 32])
def test_ranges_cover_every_image(brightest):
    net = Net(("batch", 3, 4, 4))
    backbone = net.backbone(net.down("input", 3, 4))
    inputs = [np.full((1, 3, 4, 4), 100 if i == brightest else 1, np.float32) for i in range(33)]
    assert constants(to_int8(backbone, inputs))["input_scale"] == pytest.approx(100 / 255)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_equalising_evens_out_the_channels_and_changes_no_output(groups, pictures):
    net = Net()
    loudness = np.geomspace(1, 16, 8).reshape(8, 1, 1, 1)
    x = net.op("Conv", "input", net.constant(loudness * net.random.normal(size=(1, 3, 3, 3))))
    x = net.op("MaxPool", net.op("Relu", x), kernel_shape=[2, 2], name="uneven")
    x = net.op("Relu", net.conv(x, 8, 8, groups=groups))
    model = ir.from_proto(net.model(net.squeeze_excite(net.residual(x, 8, "block"), 8, "end")))
    batch = np.concatenate(pictures)
    (before, peaks), (after, evened) = (
        checks.run(each, batch, ["end", "uneven"]) for each in (model, equalise(model, pictures))
    )
    assert checks.error(after, before) < 1e-5
    spreads = [each[:, -1].max() / each[:, 0].max() for each in (peaks, evened)]
    assert spreads == pytest.approx([16, 4], rel=1e-3)


def test_batch_norms_become_equal_convolutions(pictures):
    model = blocks.of_kind("dense_block").model
    lowered = norms_as_convolutions(model, pictures[0])
    assert checks.operators(lowered)["Conv"] == checks.operators(model)["Conv"] + 4
    assert checks.error(checks.run(lowered, pictures[1]), checks.run(model, pictures[1])) < 1e-5


def test_careful_rounding_beats_the_nearest_level_on_new_images(resnet, pictures):
    nearest = read_convolutions(resnet.model)
    for conv in nearest:
        step = np.abs(conv.weight).max(axis=(2, 3, 4), keepdims=True) / LEVELS
        conv.weight = (conv.weight / step).round() * step
    models = with_convolutions(resnet.model, nearest), round_weights(resnet.model, pictures[:9])
    new = np.concatenate(pictures[9:])
    (exact,) = checks.run(resnet.model, new)
    plain, careful = (checks.error(checks.run(model, new)[0], exact) for model in models)
    assert careful < 0.8 * plain


def test_the_quantiser_keeps_the_rounded_weights(resnet, pictures):
    rounded = read_convolutions(round_weights(equalise(resnet.model, pictures), pictures))
    model = to_int8(resnet, pictures)
    values, model = constants(model), checks.proto(model)
    makers = {node.output[0]: node for node in model.graph.node}
    stored = [makers[node.input[1]].input for node in model.graph.node if node.op_type == "Conv"]
    for conv, (levels, step, _) in zip(rounded, stored, strict=True):
        weight = values[levels] * values[step].reshape(-1, 1, 1, 1)
        np.testing.assert_allclose(weight, conv.weight[0], atol=1e-6)


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "VALID", "dilations": [2, 3]},
        {"pads": [0, 1, 1, 2], "strides": [2, 1]},
    ],
)
def test_int8_takes_odd_convolutions_and_dead_filters(attributes):
    net = Net()
    weight = net.random.normal(0, 0.2, (8, 8, 2, 3)) * np.arange(8).reshape(8, 1, 1, 1)
    bias = net.constant(np.full(8, 2))
    x = net.op("Conv", net.down("input", 3, 8), net.constant(weight), bias, **attributes)
    backbone = net.backbone(x)
    checks.assert_chain_equals_whole(checks.network(backbone, "int8"), block_ends(backbone), 0.05)


@pytest.mark.parametrize("kind", blocks.KINDS)
def test_fp16_stages_agree_with_fp32(kind):
    backbone = blocks.of_kind(kind)
    network = checks.network(backbone, "fp16")
    checks.assert_chain_equals_whole(network, tolerance=5e-3)
    (stage,) = checks.stages(network, backbone.cuts[-1:])
    activation, features = checks.run(stage, checks.pixels(backbone))
    assert (activation.dtype, features.dtype) == (np.float16, np.float32)


@pytest.mark.parametrize(("gain", "fits"), [(6e3, True), (6e4, False)])
def test_fp16_pools_large_values_and_shows_an_overflow(gain, fits):
    net = Net()
    backbone = net.backbone(net.op("Conv", "input", net.constant(np.full((2, 3, 1, 1), gain))))
    stages = checks.stages(checks.network(backbone, "fp16"), backbone.cuts)
    (features,) = checks.chained(stages, np.full((1, 32, 32, 3), 255, np.uint8))
    np.testing.assert_allclose(features, 3 * gain if fits else np.inf, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64])
def test_an_input_that_is_cast_to_float32(dtype, precision):
    net = Net()
    x = net.op("Div", net.op("Cast", "input", to=TensorProto.FLOAT), net.constant(255))
    model = net.model(tiny.resnet(net, x))
    model.graph.input[0].type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(
        np.dtype(dtype)
    )
    backbone = from_onnx(model, "tiny")
    images, cuts = checks.pixels(backbone), block_ends(backbone)
    inputs = images.transpose(0, 3, 1, 2).astype(backbone.image.dtype)
    converted = {
        "fp32": lambda: backbone.model,
        "fp16": lambda: to_fp16(backbone),
        "int8": lambda: to_int8(backbone, [inputs]),
    }[precision]()
    network = Network(backbone, make_recipe(backbone, "none"), precision, converted, "")
    got = checks.chained(checks.stages(network, cuts), images)[-1]
    assert checks.error(got, checks.run(model, inputs.astype(dtype))[0].mean(axis=(2, 3))) < 0.05


def test_a_float16_backbone_serves_every_precision(resnet):
    half = from_onnx(checks.proto(checks.network(resnet, "fp16").model), "half", resnet.size)
    assert [cut.name for cut in block_ends(half)] == [cut.name for cut in block_ends(resnet)]
    images = checks.pixels(half)
    (expected,) = checks.averages(resnet, resnet.cuts[-1:], images)
    for precision in ("fp32", "fp16", "int8"):
        stages = checks.stages(checks.network(half, precision), block_ends(half))
        assert checks.error(checks.chained(stages, images)[-1], expected) < 0.05


def test_equalising_follows_a_residual_stream(pictures):
    net, loudness = Net(), np.geomspace(1, 16, 8).reshape(8, 1, 1, 1)
    x = net.op("Conv", "input", net.constant(loudness * net.random.normal(size=(1, 3, 3, 3))))
    update = net.op("Conv", x, net.constant(np.eye(8).reshape(8, 8, 1, 1)))
    model = ir.from_proto(
        net.model(net.conv(net.op("Add", x, update, name="stream"), 8, 8, name="end"))
    )
    batch = np.concatenate(pictures)
    (before, peaks), (after, evened) = (
        checks.run(each, batch, ["end", "stream"]) for each in (model, equalise(model, pictures))
    )
    assert checks.error(after, before) < 1e-5
    assert [x[:, -1].max() / x[:, 0].max() for x in (peaks, evened)] == pytest.approx([16, 4], 1e-3)
