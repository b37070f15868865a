"""An antialiased change of height in ONNX operators, for sizes that are known only when it runs.

ONNX Runtime's own antialiased Resize works a pixel at a time. Here each block of new rows is one
matrix product of its filter weights and the old rows beneath it, which is several times as fast.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp_export.graph.branches import for_each
from offramp_export.graph.building import Builder

_BLOCK = 8  # new rows; most of a larger block's weights would be zeros
_BYTES_AT_ONCE = 2**17  # so that their floating-point copy stays in the cache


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


def with_row_count(graph: Builder, rows: ir.Value, count: ir.Value, filter: Filter) -> ir.Value:
    """`rows` is a uint8 matrix, and `count` holds one number."""
    op, integers = graph.op, graph.integers

    def shared_out(total: ir.Value, each: ir.Value) -> ir.Value:
        return op("Add", op("Div", op("Sub", total, integers(1)), each), integers(1))

    blocks = shared_out(count, integers(_BLOCK))
    turns = op("Min", shared_out(op("Size", rows), integers(_BYTES_AT_ONCE)), blocks)
    layout = op("Concat", turns, shared_out(blocks, turns), integers(_BLOCK, 1), axis=0)
    # The last new row is repeated to fill the last turn.
    new = op("Min", _first_numbers(graph, op("ReduceProd", layout)), op("Sub", count, integers(1)))
    sources, weights = _filter_windows(
        graph, op("Reshape", new, layout), op("Shape", rows, end=1), count, filter
    )

    def turn(sources: ir.Value, weights: ir.Value) -> ir.Value:
        windows = op("Gather", rows, op("Squeeze", sources, integers(1)))
        sums = op("MatMul", weights, graph.cast(windows, np.float32))
        return op("QuantizeLinear", sums, graph.constant(1))  # rounds, and clips to 0..255

    result = for_each(
        graph, turn, {sources: (np.int64, 3), weights: (np.float32, 3)}, (np.uint8, 3)
    )
    return op("Slice", op("Flatten", result, axis=3), integers(0), count)


def _filter_windows(
    graph: Builder, new: ir.Value, have: ir.Value, want: ir.Value, filter: Filter
) -> tuple[ir.Value, ir.Value]:
    """The old rows beneath each block of `new` rows, and each new row's weights for them."""
    op, number = graph.op, graph.constant
    new, have, want = (graph.cast(each, np.float32) for each in (new, have, want))
    scale = op("Div", have, want)
    stretch = op("Max", scale, number(1))  # shrinking widens the filter, which antialiases
    reach = op("Mul", stretch, number(filter.reach))
    centres = op("Sub", op("Mul", op("Add", new, number(0.5)), scale), number(0.5))

    span = op("Sum", op("Mul", scale, number(_BLOCK - 1)), reach, reach)
    length = op("Min", op("Ceil", op("Add", span, number(1))), have)
    length = op("Max", length, number(1))  # so an empty image fails, and is not taken for black
    first = op("Ceil", op("Sub", op("Gather", centres, graph.integers(0), axis=2), reach))
    first = op("Min", op("Relu", first), op("Sub", have, length))
    sources = op("Add", graph.cast(first, np.int64), _first_numbers(graph, length))

    distances = op("Abs", op("Sub", graph.cast(sources, np.float32), centres))
    weights = filter.weights(graph, op("Div", distances, stretch))
    return sources, op("Div", weights, op("ReduceSum", weights, graph.integers(3)))


def _first_numbers(graph: Builder, count: ir.Value) -> ir.Value:
    start, step = (graph.constant(each, np.int64) for each in (0, 1))
    return graph.op("Range", start, graph.op("Squeeze", graph.cast(count, np.int64)), step)
