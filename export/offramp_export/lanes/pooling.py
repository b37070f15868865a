"""From the tensor at a cut to one float32 vector an image, which is all that a head sees.

A head sees one cut. Several cuts at once helped on one data set of three, and second-order pooling
on none of two.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp_export.graph.building import Builder

Dimensions = Sequence[int]
"""Of one image's tensor, channels last: a map's height and width, or its tokens, and channels."""


class Pooling(NamedTuple):
    add: Callable[[Builder, ir.Value, Dimensions], ir.Value]  # it gets float32, channels last
    width: Callable[[Dimensions], int]


def _whole(extent: Dimensions) -> list[NDArray[np.bool_]]:
    return [np.ones(extent, bool)]


def _overall(extent: Dimensions) -> list[NDArray[np.bool_]]:
    """The whole map, or all the tokens and the class token."""
    return [*_whole(extent), np.arange(extent[0]) == 0] if len(extent) == 1 else _whole(extent)


def _grid(extent: Dimensions) -> list[NDArray[np.bool_]]:
    """A map's four quarters too."""
    if len(extent) == 1 or min(extent) == 1:
        return _overall(extent)
    firsts = [np.arange(side) < (side + 1) // 2 for side in extent]  # odd sides share their middle
    rows, columns = ((first, first[::-1]) for first in firsts)
    return [*_whole(extent), *(np.outer(row, column) for row in rows for column in columns)]


def _averages(
    regions_of: Callable[[Dimensions], list[NDArray[np.bool_]]], roots: bool = True,
    with_maximum: bool = False,
) -> Pooling:  # fmt: skip
    def add(graph: Builder, tensor: ir.Value, dimensions: Dimensions) -> ir.Value:
        *extent, channels = dimensions
        masks = np.reshape(regions_of(extent), (-1, math.prod(extent)))
        weights = graph.constant(masks / masks.sum(axis=1, keepdims=True))
        positions = graph.op("Reshape", tensor, graph.integers(0, math.prod(extent), channels))
        pooled = graph.op("Flatten", graph.op("MatMul", weights, positions))
        if with_maximum:
            peaks = graph.op("ReduceMax", positions, graph.integers(1), keepdims=0)
            pooled = graph.op("Concat", pooled, peaks, axis=1)
        return _signed_root(graph, pooled) if roots else pooled

    return Pooling(add, lambda shape: (len(regions_of(shape[:-1])) + with_maximum) * shape[-1])


def _signed_root(graph: Builder, values: ir.Value) -> ir.Value:
    return graph.op("Mul", graph.op("Sign", values), graph.op("Sqrt", graph.op("Abs", values)))


def _logits(graph: Builder, tensor: ir.Value, dimensions: Dimensions) -> ir.Value:
    """One output stands for two classes."""
    return graph.op("Mul", tensor, graph.constant([-0.5, 0.5])) if dimensions[0] == 1 else tensor


def _logarithms(graph: Builder, tensor: ir.Value, dimensions: Dimensions) -> ir.Value:
    if dimensions[0] == 1:
        tensor = graph.op("Concat", graph.op("Sub", graph.constant(1), tensor), tensor, axis=1)
    return graph.op("Log", graph.op("Max", tensor, graph.constant(1e-20)))


CHOSEN_POOLINGS = ("average", "max-average", "grid")  # the search's choices, the cheapest first

POOLINGS = {
    "average": _averages(_overall),
    "max-average": _averages(_overall, with_maximum=True),  # for what is small, and anywhere
    "grid": _averages(_grid),  # for objects that are aligned
    "global-average": _averages(_whole, roots=False),  # the paper's
    "none": Pooling(lambda graph, tensor, dimensions: graph.op("Flatten", tensor), math.prod),
    # A classifier's own output becomes logits.
    "logits": Pooling(_logits, lambda dimensions: max(2, *dimensions)),
    "probabilities": Pooling(_logarithms, lambda dimensions: max(2, *dimensions)),
}
