"""Antialiased resizing along one axis in ONNX operators, for sizes that are known only at run time.

ONNX Runtime's own antialiased Resize works a pixel at a time. Here each block of new lines (rows or
columns) is one matrix product of its filter weights and the old lines beneath it. A loop takes the
picture a strip of rows at a time, so that it is never all in floating point.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp_export.graph.branches import ResultType, for_each
from offramp_export.graph.building import Builder

_BLOCK = 8  # new lines; most of a larger block's weights would be zeros
_USUAL_STRIP = 2**17  # bytes, whose floating-point copy stays in the cache
_HALVES_UP = 1 - 2**-21  # dividing by this rounds halves up, as Pillow does, and not to even


def _triangle(graph: Builder, distances: ir.Value) -> ir.Value:
    return graph.op("Relu", graph.op("Sub", graph.constant(1), distances))


def _cubic(graph: Builder, distances: ir.Value) -> ir.Value:
    """Keys's filter with a = -0.5, as the sum of a piece that reaches 1 and one that reaches 2."""

    def piece(reach: float, slope: float, offset: float) -> ir.Value:
        rest = graph.op("Relu", graph.op("Sub", graph.constant(reach), distances))
        line = graph.op("Add", graph.op("Mul", rest, graph.constant(slope)), graph.constant(offset))
        return graph.op("Mul", graph.op("Mul", rest, rest), line)

    return graph.op("Add", piece(1, -2, 1), piece(2, 0.5, -0.5))


class Filter(NamedTuple):
    weights: Callable[[Builder, ir.Value], ir.Value]
    reach: int  # the distance from which its weights are zero


BILINEAR, BICUBIC = Filter(_triangle, 1), Filter(_cubic, 2)


def with_height(graph: Builder, rows: ir.Value, height: ir.Value, kernel: Filter) -> ir.Value:
    """`rows` is a uint8 matrix with a row for each of the picture's. `height` holds one number."""
    new = _in_strips(graph, height, graph.op("Size", rows))
    sources, weights = _windows(graph, new, graph.op("Shape", rows, end=1), height, kernel)
    slices: dict[ir.Value, ResultType] = {sources: (np.int64, 3), weights: (np.float32, 3)}
    result = for_each(graph, partial(_new_lines, graph, rows), slices, (np.uint8, 3))
    return graph.op("Slice", graph.op("Flatten", result, axis=3), graph.integers(0), height)


def with_width(graph: Builder, rows: ir.Value, width: ir.Value, kernel: Filter) -> ir.Value:
    """As `with_height`. Only whole rows are fast to pick out, so each strip is transposed."""
    op, integers = graph.op, graph.integers
    height, have = op("Shape", rows, end=1), op("Div", op("Shape", rows, start=1), integers(3))
    windows = _windows(graph, _in_strips(graph, width, integers(1)), have, width, kernel)
    sources, weights = (op("Squeeze", each, integers(0)) for each in windows)
    by_column = op("Concat", have, integers(-1), axis=0)

    def strip(numbers: ir.Value) -> ir.Value:
        numbers = op("Reshape", numbers, integers(-1))
        columns = op("Reshape", op("Transpose", op("Gather", rows, numbers)), by_column)
        by_colour = op("Concat", integers(-1), op("Shape", numbers), axis=0)
        return op(
            "Transpose", op("Reshape", _new_lines(graph, columns, sources, weights), by_colour)
        )

    slices: dict[ir.Value, ResultType] = {
        _in_strips(graph, height, op("Size", rows)): (np.int64, 3)
    }
    result = op("Flatten", for_each(graph, strip, slices, (np.uint8, 2)), axis=2)
    ends = op("Concat", height, op("Mul", width, integers(3)), axis=0)
    return op("Slice", result, integers(0, 0), ends)


def _new_lines(graph: Builder, lines: ir.Value, sources: ir.Value, weights: ir.Value) -> ir.Value:
    windows = graph.op("Gather", lines, graph.op("Squeeze", sources, graph.integers(1)))
    sums = graph.op("MatMul", weights, graph.cast(windows, np.float32))
    return graph.op("QuantizeLinear", sums, graph.constant(_HALVES_UP))  # it clips to 0..255 too


def _in_strips(graph: Builder, count: ir.Value, byte_count: ir.Value) -> ir.Value:
    """The numbers below `count`, as strips × blocks × lines × 1. The last fills any space left."""
    op, integers = graph.op, graph.integers

    def divided_up(total: ir.Value, each: ir.Value) -> ir.Value:
        return op("Add", op("Div", op("Sub", total, integers(1)), each), integers(1))

    blocks = divided_up(count, integers(_BLOCK))
    strips = op("Min", divided_up(byte_count, integers(_USUAL_STRIP)), blocks)
    layout = op("Concat", strips, divided_up(blocks, strips), integers(_BLOCK, 1), axis=0)
    numbers = op("Min", _range(graph, op("ReduceProd", layout)), op("Sub", count, integers(1)))
    return op("Reshape", numbers, layout)


def _windows(
    graph: Builder, new: ir.Value, have: ir.Value, want: ir.Value, kernel: Filter
) -> tuple[ir.Value, ir.Value]:
    """The old lines beneath each block of `new` lines, and each new line's weights for them."""
    op, number = graph.op, graph.constant
    new, have, want = (graph.cast(each, np.float32) for each in (new, have, want))
    scale = op("Div", have, want)
    stretch = op("Max", scale, number(1))  # shrinking widens the filter, which antialiases
    reach = op("Mul", stretch, number(kernel.reach))
    centres = op("Sub", op("Mul", op("Add", new, number(0.5)), scale), number(0.5))

    span = op("Sum", op("Mul", scale, number(_BLOCK - 1)), reach, reach)
    length = op("Min", op("Ceil", op("Add", span, number(1))), have)
    length = op("Max", length, number(1))  # so an empty image fails, and is not taken for black
    first = op("Ceil", op("Sub", op("Gather", centres, graph.integers(0), axis=2), reach))
    first = op("Min", op("Relu", first), op("Sub", have, length))
    sources = op("Add", graph.cast(first, np.int64), _range(graph, length))

    distances = op("Abs", op("Sub", graph.cast(sources, np.float32), centres))
    weights = kernel.weights(graph, op("Div", distances, stretch))
    return sources, op("Div", weights, op("ReduceSum", weights, graph.integers(3)))


def _range(graph: Builder, count: ir.Value) -> ir.Value:
    start, step = (graph.constant(each, np.int64) for each in (0, 1))
    return graph.op("Range", start, graph.op("Squeeze", graph.cast(count, np.int64)), step)
