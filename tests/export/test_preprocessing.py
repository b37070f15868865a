from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import blocks
import graph_checks as checks
import tiny
from blocks import Net, from_onnx
from offramp.errors import UsageError
from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.lanes.slicing import Slice
from offramp_export.options import Options
from offramp_export.precision.network import Network


@pytest.fixture(scope="module")
def wide():
    return blocks.resnet(("batch", 3, 28, 42))


def first_layer_sees(backbone, images, size=None, **recipe):
    network = Network(backbone, make_recipe(backbone, **recipe), "fp32", backbone.model, "")
    graph = Slice(network, size or backbone.size)
    (values,) = checks.run(graph.giving([graph["input"]]), images)
    return values if backbone.image.channels_last else values.transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("imagenet", [(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225]),
        ("inception", [1, -1, -1]),
        ("caffe", [-103.939, -116.779, 255 - 123.68]),
        ("unit", [1, 0, 0]),
        ("none", [255, 0, 0]),
    ],
)
def test_presets_on_pure_red(wide, preset, expected):
    red = np.full((1, 28, 42, 3), (255, 0, 0), np.uint8)
    got = first_layer_sees(wide, red, preset=preset)
    np.testing.assert_allclose(got, np.broadcast_to(expected, red.shape), rtol=1e-5)


def test_own_values_follow_the_backbones_channel_order(wide):
    images = checks.pixels(wide)
    got = first_layer_sees(wide, images, mean=[1, 2, 3], std=[4], channel_order="bgr")
    np.testing.assert_allclose(got, (images[..., ::-1] - [1.0, 2, 3]) / 4)


def test_a_presets_values_stay_with_their_colours(wide):
    images = checks.pixels(wide)
    rgb, bgr = (
        first_layer_sees(wide, images, preset="imagenet", channel_order=order)
        for order in ("rgb", "bgr")
    )
    np.testing.assert_array_equal(bgr, rgb[..., ::-1])


def test_one_channel_gets_the_luma():
    grey = blocks.resnet(("batch", 1, 20, 12))
    images = checks.pixels(grey)
    expected = images @ [[0.299], [0.587], [0.114]] / 255
    np.testing.assert_allclose(first_layer_sees(grey, images, preset="unit"), expected, rtol=1e-5)
    with pytest.raises(UsageError, match="1 channel"):
        make_recipe(grey, "imagenet")


def taking_bytes():
    net = Net(("batch", 32, 32, 3))
    x = net.op("Div", net.op("Cast", "input", to=TensorProto.FLOAT), net.constant(255))
    model = net.model(tiny.resnet(net, net.op("Transpose", x, perm=blocks.TO_FIRST)))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    return from_onnx(model, "tiny")


def test_a_uint8_input_gets_the_pixels_themselves():
    backbone = taking_bytes()
    images = checks.pixels(backbone)
    got = first_layer_sees(backbone, images, preset="none")
    np.testing.assert_array_equal(got, images, strict=True)


def test_a_uint8_input_cannot_hold_normalised_values():
    with pytest.raises(UsageError, match=r"uint8.*--preprocess none"):
        make_recipe(taking_bytes(), "imagenet")


@pytest.mark.parametrize("side", [7, 8, 12, 14, 20, 27])
def test_a_smaller_size_shows_the_same_picture(wide, side):
    y, x = np.mgrid[:28, :42]
    ramps = np.stack([8 * y, 6 * x, np.full_like(x, 77)], axis=-1).astype(np.uint8)[np.newaxis]
    height, width = size = wide.scaled(side)
    (got,) = first_layer_sees(wide, ramps, size, preset="none")
    assert got.shape == (height, width, 3)
    # Up to a box's remainder is lost at the far edges.
    np.testing.assert_allclose(
        got[:, 0, 0] / 8, (np.arange(height) + 0.5) * 28 / height - 0.5, atol=1
    )
    np.testing.assert_allclose(
        got[0, :, 1] / 6, (np.arange(width) + 0.5) * 42 / width - 0.5, atol=2
    )
    np.testing.assert_allclose(got[..., 2], 77, rtol=1e-5)


def test_a_fine_checkerboard_shrinks_to_grey(wide):
    board = np.broadcast_to(np.indices((28, 42)).sum(axis=0)[..., None] % 2 * 255, (1, 28, 42, 3))
    got = first_layer_sees(wide, board.astype(np.uint8), (14, 21), preset="none")
    np.testing.assert_allclose(got, 127.5, rtol=1e-5)


def test_a_named_backbone_brings_its_recipe_and_options_override_it(wide):
    named = replace(wide, normalisation={"mean": [1, 2, 3], "std": [4, 5, 6], "bgr": True})
    own = make_recipe(named)
    assert (own.size, own.mean, own.std) == ((28, 42), (1, 2, 3), (4, 5, 6))
    assert own.colours == "bgr"
    assert make_recipe(named, "unit").std == (255, 255, 255)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "does not say how"),
        ({"mean": [1]}, "both --mean and --std"),
        ({"preset": "unit", "mean": [1], "std": [1]}, "either --preprocess"),
        ({"mean": [1, 2], "std": [1]}, "one for each channel"),
        ({"mean": [1], "std": [0]}, "positive"),
        ({"mean": [np.nan], "std": [1]}, "finite"),
        ({"mean": [1], "std": [np.inf]}, "finite"),
        ({"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, "by 255"),
    ],
)
def test_wrong_recipes_are_refused(wide, options, message):
    with pytest.raises(UsageError, match=message):
        make_recipe(wide, **options)


@pytest.mark.parametrize("size", [(12, 18), (20, 30), (14, 21)])
def test_a_new_pixel_is_the_mean_of_the_area_that_it_covers(wide, size):
    images = checks.pixels(wide)
    fine = images.astype("f").repeat(size[0], axis=1).reshape(3, size[0], 28, 42, 3).mean(axis=2)
    expected = fine.repeat(size[1], axis=2).reshape(3, *size, 42, 3).mean(axis=3)
    np.testing.assert_allclose(
        first_layer_sees(wide, images, size, preset="none"), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("unit", ["unit", None, "unit"]),
        (["unit"], ["unit", None, "unit"]),
        (["unit", "caffe"], ["unit", None, "caffe"]),
        (["unit", "none", "caffe"], ["unit", "none", "caffe"]),
        (None, [None] * 3),
    ],
)
def test_an_option_is_for_all_files_or_for_each(given, expected):
    specs = ["a.onnx", "keras:VGG16", "b.keras"]
    assert Options(preprocess=given).for_each("preprocess", specs) == expected


def test_one_mean_is_not_taken_for_one_for_each():
    specs = ["a.onnx", "b.onnx", "c.onnx"]
    assert Options(mean=[1, 2, 3]).for_each("mean", specs) == [[1, 2, 3]] * 3
    assert Options(input_size=(96, 64)).for_each("input_size", specs[:2]) == [(96, 64)] * 2
    assert Options(preprocess="unit").for_each("preprocess", ["keras:VGG16"]) == ["unit"]
    with pytest.raises(UsageError, match="--mean is given 2 times"):
        Options(mean=[[1], [2]]).for_each("mean", specs)
