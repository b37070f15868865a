"""A faster form of an INT8 network's first convolution, which gives the same numbers.

ONNX Runtime's direct INT8 kernel needs a multiple of four channels. For an image's three it copies
out every patch first, which can take a quarter of a small network's time. But four neighbouring
pixels already lie in memory as one pixel of twelve channels. So the image is read that way, with
filters that are shifted to match.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import Size
from offramp_export.graph.walking import array, name_of, producer

_GROUP = 4  # pixels
_STRIDES = (2, 4)  # at 1, the shifted filters are mostly zeros, which cost as much as they save
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_PIXELWISE = {"Add", "Cast", "DequantizeLinear", "Div", "Mul", "QuantizeLinear", "Sub"}


def group_stem_pixels(graph: Builder, image: ir.Value, size: Size) -> None:
    """Rewrite the quantised convolutions that read `image`, where their form allows it."""
    for conv in [x for x in graph.graph if x.op_type == "Conv" and _reads(x, image)]:
        _rewrite(graph, conv, size)


def _reads(node: ir.Node, image: ir.Value) -> bool:
    """Directly, or through steps that keep its height and width."""
    while (source := node.inputs[0]) is not image:
        earlier = source.producer() if source else None
        if not earlier:
            return False
        node, order = earlier, tuple(earlier.attributes.get_ints("perm", ()))
        if node.op_type not in _PIXELWISE and order not in (_TO_LAST, _TO_FIRST):
            return False
    return True


def _rewrite(graph: Builder, conv: ir.Node, size: Size) -> None:
    operands = [producer(value, "DequantizeLinear") for value in conv.inputs if value]
    readers, settings = conv.outputs[0].consumers(), conv.attributes
    if not all(operands) or [each.op_type for each in readers] != ["QuantizeLinear"]:
        return
    pixels, weight, *bias = (each.inputs for each in operands if each)
    filters, strides = array(weight[0]), settings.get_ints("strides", (1, 1))
    is_plain = settings.get_int("group", 1) == max(settings.get_ints("dilations", (1,))) == 1
    if filters is None or filters.ndim != 4 or not is_plain or strides[1] not in _STRIDES:
        return
    if filters.shape[1] not in (1, 3):  # a Transpose has put a side in the colours' place
        return
    top, left, bottom, right = pads = _pads(conv, size, filters.shape[2:], tuple(strides))
    results = (left + size[1] + right - filters.shape[3]) // strides[1] + 1
    copies = _GROUP // strides[1]  # of each filter: one for each result in a group
    if min(pads) < 0 or size[1] % _GROUP or results != size[1] // strides[1]:
        return
    groups_before = math.ceil(left / _GROUP)
    shifted = _shifted(filters, groups_before * _GROUP - left, strides[1], copies)
    groups_after = shifted.shape[3] - 1 - groups_before
    if groups_after < 0:
        return

    def for_each_copy(value: ir.Value | None) -> ir.Value:
        numbers = array(value)
        assert numbers is not None
        return graph.constant(np.resize(numbers, len(shifted)), numbers.dtype)

    def with_channels(tensor: ir.Value | None, count: int) -> ir.Value:
        """No byte moves, since ONNX Runtime cancels these Transposes against its own."""
        rows = graph.op("Transpose", tensor, perm=_TO_LAST)
        rows = graph.op("Reshape", rows, graph.integers(0, 0, -1, count))
        return graph.op("Transpose", rows, perm=_TO_FIRST)

    stored = [[graph.constant(shifted, shifted.dtype), *map(for_each_copy, weight[1:])]]
    stored += [list(map(for_each_copy, each)) for each in bias]
    grouped = graph.op(
        "Conv",
        graph.op("DequantizeLinear", with_channels(pixels[0], shifted.shape[1]), *pixels[1:]),
        *(graph.op("DequantizeLinear", *each, axis=0) for each in stored),
        strides=[strides[0], 1],
        pads=[top, groups_before, bottom, groups_after],
    )
    quantised = graph.op("QuantizeLinear", grouped, *readers[0].inputs[1:])
    graph.replace(name_of(readers[0].outputs[0]), with_channels(quantised, len(filters)))


def _pads(
    conv: ir.Node, size: Size, kernel: tuple[int, ...], strides: tuple[int, ...]
) -> list[int]:
    """Top, left, bottom and right. Filters that skip pixels can have less than none."""
    mode = conv.attributes.get_string("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(conv.attributes.get_ints("pads", (0, 0, 0, 0)))
    sides = zip(size, kernel, strides, strict=True)
    totals = [span - (side % stride or stride) for side, span, stride in sides]
    before = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
    return [*before, *(total - first for total, first in zip(totals, before, strict=True))]


def _shifted(filters: NDArray[Any], start: int, stride: int, copies: int) -> NDArray[Any]:
    """Filters over groups. Copy n begins `start + n * stride` pixels into its first group."""
    count, channels, height, width = filters.shape
    groups = math.ceil((start + (copies - 1) * stride + width) / _GROUP)
    wide = np.zeros((copies, count, channels, height, groups * _GROUP), filters.dtype)
    for number, copy in enumerate(wide):
        copy[..., start + number * stride :][..., :width] = filters
    wide = wide.reshape(copies * count, channels, height, groups, _GROUP)
    return np.moveaxis(wide, -1, 1).reshape(copies * count, _GROUP * channels, height, groups)
