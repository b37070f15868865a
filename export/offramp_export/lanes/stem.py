"""A faster form of an INT8 or FP16 network's first convolution, which has the same sums.

ONNX Runtime's direct INT8 kernel needs a multiple of four channels, and a GPU's tensor cores a
multiple of eight. An image has three, and so gets a kernel that can take a quarter of a small
network's time. But four neighbouring pixels already lie in memory as one pixel of twelve channels.
So the image is read that way, with filters that are shifted to match.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import Size
from offramp_export.graph.walking import array, name_of, producer

_GROUPS = {"int8": 4, "fp16": 8}  # pixels
_STRIDES = (2, 4)  # at 1, the shifted filters are mostly zeros, which cost as much as they save
_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_PIXELWISE = {"Add", "Cast", "DequantizeLinear", "Div", "Mul", "QuantizeLinear", "Sub"}


class _Grouped(NamedTuple):
    """A convolution over groups of pixels. Each filter has a copy for each result in a group."""

    filters: NDArray[Any]
    settings: dict[str, Any]
    original_count: int  # of filters


def group_stem_pixels(graph: Builder, image: ir.Value, size: Size, precision: str) -> None:
    """Rewrite the convolutions that read `image`, where their form allows it."""
    if group := _GROUPS.get(precision):
        rewrite = _rewrite_quantised if precision == "int8" else _rewrite_float
        for conv in [x for x in graph.graph if x.op_type == "Conv" and _reads(x, image)]:
            rewrite(graph, conv, size, group)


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


def _rewrite_float(graph: Builder, conv: ir.Node, size: Size, group: int) -> None:
    pixels, weight, *bias = filter(None, conv.inputs)
    grouped = _grouped(conv, array(weight), size, group)
    if not grouped or any(array(each) is None for each in bias):
        return
    result = graph.op(
        "Conv",
        _with_channels(graph, pixels, grouped.filters.shape[1]),
        graph.constant(grouped.filters, grouped.filters.dtype),
        *(_for_each_copy(graph, each, grouped) for each in bias),
        **grouped.settings,
    )
    graph.replace(name_of(conv.outputs[0]), _with_channels(graph, result, grouped.original_count))


def _rewrite_quantised(graph: Builder, conv: ir.Node, size: Size, group: int) -> None:
    operands = [producer(value, "DequantizeLinear") for value in conv.inputs if value]
    readers = conv.outputs[0].consumers()
    if not all(operands) or [each.op_type for each in readers] != ["QuantizeLinear"]:
        return
    pixels, weight, *bias = (each.inputs for each in operands if each)
    if not (grouped := _grouped(conv, array(weight[0]), size, group)):
        return
    filters, repeated = grouped.filters, partial(_for_each_copy, graph, grouped=grouped)
    stored = [[graph.constant(filters, filters.dtype), *map(repeated, weight[1:])]]
    stored += [list(map(repeated, each)) for each in bias]
    groups = _with_channels(graph, pixels[0], filters.shape[1])
    result = graph.op(
        "Conv",
        graph.op("DequantizeLinear", groups, *pixels[1:]),
        *(graph.op("DequantizeLinear", *each, axis=0) for each in stored),
        **grouped.settings,
    )
    result = graph.op("QuantizeLinear", result, *readers[0].inputs[1:])
    result = _with_channels(graph, result, grouped.original_count)
    graph.replace(name_of(readers[0].outputs[0]), result)


def _grouped(
    conv: ir.Node, filters: NDArray[Any] | None, size: Size, group: int
) -> _Grouped | None:
    settings = conv.attributes
    strides = settings.get_ints("strides", (1, 1))
    is_plain = settings.get_int("group", 1) == max(settings.get_ints("dilations", (1,))) == 1
    if filters is None or filters.ndim != 4 or not is_plain or strides[1] not in _STRIDES:
        return None
    if filters.shape[1] not in (1, 3):  # a Transpose has put a side in the colours' place
        return None
    top, left, bottom, right = pads = _pads(conv, size, filters.shape[2:], tuple(strides))
    results = (left + size[1] + right - filters.shape[3]) // strides[1] + 1
    if min(pads) < 0 or size[1] % group or results != size[1] // strides[1]:
        return None
    groups_before = math.ceil(left / group)
    shifted = _shifted(filters, groups_before * group - left, strides[1], group)
    groups_after = shifted.shape[3] - 1 - groups_before
    if groups_after < 0:
        return None
    pads = [top, groups_before, bottom, groups_after]
    return _Grouped(shifted, {"strides": [strides[0], 1], "pads": pads}, len(filters))


def _for_each_copy(graph: Builder, value: ir.Value | None, grouped: _Grouped) -> ir.Value:
    numbers = array(value)
    assert numbers is not None
    return graph.constant(np.resize(numbers, len(grouped.filters)), numbers.dtype)


def _with_channels(graph: Builder, tensor: ir.Value | None, count: int) -> ir.Value:
    """No byte moves, since ONNX Runtime cancels these Transposes against its own."""
    rows = graph.op("Transpose", tensor, perm=_TO_LAST)
    rows = graph.op("Reshape", rows, graph.integers(0, 0, -1, count))
    return graph.op("Transpose", rows, perm=_TO_FIRST)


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


def _shifted(filters: NDArray[Any], start: int, stride: int, group: int) -> NDArray[Any]:
    """Filters over groups. Copy n begins `start + n * stride` pixels into its first group."""
    (count, channels, height, width), copies = filters.shape, group // stride
    groups = math.ceil((start + (copies - 1) * stride + width) / group)
    wide = np.zeros((copies, count, channels, height, groups * group), filters.dtype)
    for number, copy in enumerate(wide):
        copy[..., start + number * stride :][..., :width] = filters
    wide = wide.reshape(copies * count, channels, height, groups, group)
    return np.moveaxis(wide, -1, 1).reshape(copies * count, group * channels, height, groups)
