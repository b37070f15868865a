import numpy as np
import onnx_ir as ir
import pytest

import blocks
import graph_checks as checks
from blocks import Net
from offramp_export.plan.candidates import smaller_lanes


def with_even_positions(side, batch="batch"):
    """Every patch has the same position embedding, so it is the same network at any size."""
    net, patches = Net((batch, 3, side, side)), (side // 8) ** 2
    lead = batch if isinstance(batch, int) else -1
    x = net.reshape(net.conv("input", 3, 12, kernel=7, stride=8), lead, 12, patches)
    x = net.op("Transpose", x, perm=[0, 2, 1])
    token = net.op("Mul", net.op("ReduceMean", x, net.integers(1)), net.constant(2))
    positions = np.repeat(net.random.normal(size=(1, 2, 12)), [1, patches], axis=1)
    x = net.op("Add", net.op("Concat", token, x, axis=1), net.constant(positions))
    heads = net.reshape(net.linear(net.norm(x, 12), 12, 12), lead, patches + 1, 2, 6)
    mixed = net.reshape(net.op("Softmax", heads, axis=1), lead, patches + 1, 12)
    return net.backbone(net.op("Add", x, net.linear(mixed, 12, 12)))


@pytest.mark.parametrize("batch", ["batch", 1])
def test_at_a_smaller_size_it_is_the_network_that_was_built_for_that_size(batch):
    large, small = with_even_positions(64, batch), with_even_positions(32)
    assert [lane.size[0] for lane in smaller_lanes(large, 16)] == [16, 24, 40, 48]
    images = checks.pixels(small)
    doubled = images.repeat(2, axis=1).repeat(2, axis=2)
    got = checks.chained(checks.stages(checks.network(large), large.cuts, (32, 32)), doubled)[-1]
    assert checks.error(got, checks.averages(small, small.cuts[-1:], images)[0]) < 1e-4


def test_position_embeddings_are_resampled_along_the_right_axes():
    net = Net(("batch", 3, 32, 48))
    x = net.op("Conv", "input", net.constant(np.zeros((2, 3, 4, 4))), strides=[4, 4])
    x = net.op("Transpose", net.reshape(x, -1, 2, 96), perm=[0, 2, 1])
    places = np.indices((8, 12)).reshape(2, 96).T[np.newaxis]
    backbone = net.backbone(net.op("Add", x, net.constant(places)))
    (stage,) = checks.stages(checks.network(backbone), backbone.cuts[-1:], (16, 24))
    tokens = checks.run(stage, checks.pixels(backbone))[0][0]
    np.testing.assert_allclose(tokens, 2 * np.indices((4, 6)).reshape(2, 24).T + 0.5, atol=0.15)


def with_a_loud_channel():
    """As in trained transformers, one channel of the tokens is hundreds of times the others."""
    net = Net()
    x, count = net.tokens(32, "batch")
    x = net.op("Add", x, net.constant(300 * np.eye(32)[0]))
    for name in ("one", "two"):
        x = net.attention(x, 32, count, name)
    return net.backbone(x)


@pytest.fixture(scope="module")
def int8():
    return checks.network(with_a_loud_channel(), "int8")


def test_int8_keeps_the_quiet_channels(int8):
    backbone, images = int8.backbone, checks.pixels(int8.backbone, 8, seed=9)
    got, exact = (
        checks.chained(checks.stages(network, backbone.cuts[-1:]), images)[-1]
        for network in (int8, checks.network(backbone))
    )
    assert np.linalg.norm(got - exact) < 0.1 * np.linalg.norm(exact - exact.mean(axis=0))


def test_int8_multiplies_integers_that_cannot_saturate(int8):
    (stage,) = checks.stages(int8, int8.backbone.cuts[-1:])
    assert checks.kernels(stage)["MatMulIntegerToFloat"] == 8
    weights = [x.const_value for x in int8.model.graph.initializers.values()]
    assert max(np.abs(x.numpy()).max() for x in weights if x.dtype == ir.DataType.INT8) == 64


def test_int8_keeps_its_integer_kernels_at_a_fixed_batch_size_as_in_a_packed_file(int8):
    (stage,) = checks.stages(int8, int8.backbone.cuts[-1:])
    stage.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    kernels = checks.kernels(stage)
    assert kernels["QGemm"] + kernels["MatMulIntegerToFloat"] == 8


def test_an_images_answer_does_not_depend_on_its_batch(int8):
    (stage,), images = checks.stages(int8, int8.backbone.cuts[-1:]), checks.pixels(int8.backbone)
    images[1:] = 255 * (images[1:] > 127)
    np.testing.assert_allclose(
        checks.run(stage, images)[0][0], checks.run(stage, images[:1])[0][0], rtol=1e-6
    )


def test_a_convolutional_network_keeps_its_usual_sizes():
    backbone = blocks.resnet(("batch", 3, 224, 224))
    assert [lane.size[0] for lane in smaller_lanes(backbone, 64)] == [64, 96, 128, 160]
