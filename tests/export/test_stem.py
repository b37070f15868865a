import numpy as np
import pytest

import graph_checks as checks
from blocks import TO_FIRST, Net
from offramp_export.lanes import slicing


def stem_network(kernel, channels=3, channels_last=False, bias=True, **attributes):
    net = Net(("batch", "h", "w", channels) if channels_last else ("batch", channels, "h", "w"))
    x = net.op("Transpose", "input", perm=TO_FIRST) if channels_last else "input"
    shapes = [(8, channels // attributes.get("group", 1), kernel, kernel), (8,)][: 1 + bias]
    operands = (net.constant(net.random.normal(0, 0.3, shape)) for shape in shapes)
    x = net.op("Relu", net.op("Conv", x, *operands, **attributes))
    return net.backbone(net.op("Relu", net.conv(x, 8, 8)), (32, 32))


def with_and_without(backbone, size, monkeypatch, precision="int8"):
    if backbone.image.channels == 1:
        grey = checks.normalised
        monkeypatch.setattr(checks, "normalised", lambda *given: grey(*given)[:, :1])
    network = checks.network(backbone, precision)
    (grouped,) = checks.stages(network, backbone.cuts[-1:], size)
    monkeypatch.setattr(slicing, "group_stem_pixels", lambda *_: None)
    (plain,) = checks.stages(network, backbone.cuts[-1:], size)
    return grouped, plain


every_stem = pytest.mark.parametrize(
    "stem",
    [
        {"kernel": 3, "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel": 3, "strides": [2, 2], "pads": [0, 0, 1, 1], "channels_last": True},
        {"kernel": 7, "strides": [2, 2], "pads": [3, 3, 3, 3], "bias": False},
        {"kernel": 3, "strides": [2, 2], "auto_pad": "SAME_UPPER"},
        {"kernel": 5, "strides": [2, 2], "auto_pad": "SAME_LOWER"},
        {"kernel": 4, "strides": [4, 4]},
        {"kernel": 11, "strides": [1, 4], "pads": [2, 5, 0, 4]},
        {"kernel": 3, "strides": [2, 2], "pads": [1, 1, 1, 1], "channels": 1},
    ],
    ids=str,
)


@every_stem
@pytest.mark.parametrize("size", [(32, 32), (23, 24)])
def test_in_fp16_eight_pixels_are_grouped(stem, size, monkeypatch):
    backbone = stem_network(**stem)
    grouped, plain = with_and_without(backbone, size, monkeypatch, "fp16")
    first = next(node for node in grouped.graph.node if node.op_type == "Conv")
    (filters,) = (each for each in grouped.graph.initializer if each.name == first.input[1])
    assert filters.dims[1] == 8 * backbone.image.channels
    images = checks.pixels(backbone)
    got, expected = (checks.run(each, images)[0] for each in (grouped, plain))
    np.testing.assert_allclose(got, expected, atol=0.005 * expected.std())


@every_stem
@pytest.mark.parametrize("size", [(32, 32), (23, 20)])
def test_grouped_pixels_give_the_same_bytes_at_no_other_cost(stem, size, monkeypatch):
    backbone = stem_network(**stem)
    grouped, plain = with_and_without(backbone, size, monkeypatch)
    channels = {each.dims[1] for each in grouped.graph.initializer if len(each.dims) == 4}
    assert channels == {4 * backbone.image.channels, 8}
    images = checks.pixels(backbone)
    np.testing.assert_array_equal(checks.run(grouped, images)[0], checks.run(plain, images)[0])
    assert set(checks.kernels(grouped) - checks.kernels(plain)) == {"Reshape"}


@pytest.mark.parametrize(
    ("stem", "size"),
    [
        ({"strides": [2, 2], "pads": [1, 1, 1, 1]}, (30, 30)),
        ({"strides": [2, 2]}, (32, 32)),
        ({"pads": [1, 1, 1, 1]}, (32, 32)),
        ({"strides": [2, 2], "pads": [2, 2, 2, 2], "dilations": [2, 2]}, (32, 32)),
        ({"kernel": 1, "strides": [4, 4], "auto_pad": "SAME_UPPER"}, (32, 32)),
    ],
    ids=["odd width", "unpadded", "stride 1", "dilated", "skipping pixels"],
)
def test_other_stems_are_left_alone(stem, size, monkeypatch):
    grouped, plain = with_and_without(stem_network(**{"kernel": 3, **stem}), size, monkeypatch)
    assert grouped == plain
