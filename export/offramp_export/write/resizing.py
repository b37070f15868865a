"""What `offramp.images.pixels` does to a picture's size, in ONNX operators."""

import numpy as np
import onnx_ir as ir

from offramp.format.metadata import Recipe
from offramp_export.graph.branches import choose
from offramp_export.graph.building import Builder


def fit_image(graph: Builder, image: ir.Value, recipe: Recipe) -> ir.Value:
    """Bring uint8 pixels, 1 × height × width × 3, to the recipe's size, unless they have it."""
    have, want = graph.op("Shape", image, start=1, end=3), graph.integers(*recipe.size)
    gap = graph.op("ReduceMax", graph.op("Abs", graph.op("Sub", have, want)))
    fit = {"squash": _squash, "crop": _crop, "pad": _pad}[recipe.fit]
    (pixels,) = choose(
        graph,
        graph.cast(gap, bool),
        lambda: [fit(graph, image, have, want)],
        lambda: [graph.op("Identity", image)],
        [(np.uint8, 4)],
    )
    return pixels


def _squash(graph: Builder, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
    """Resize one axis after the other in the order that Pillow 13 picks, as each pass rounds.

    A Resize node starts with the width. Pillow starts with the height if that loses rows, and more
    than twice as many as the width loses columns.
    """
    lost = graph.op("Sub", have, want)
    rows, columns = (graph.op("Gather", lost, graph.integers(axis)) for axis in (0, 1))
    limit = graph.op("Max", graph.op("Add", columns, columns), graph.integers(0))
    lower = graph.op("Sub", have, graph.op("Mul", lost, graph.integers(1, 0)))
    (pixels,) = choose(
        graph,
        graph.op("Greater", rows, limit),
        lambda: [_bicubic(graph, _bicubic(graph, image, lower), want)],
        lambda: [_bicubic(graph, image, want)],
        [(np.uint8, 4)],
    )
    return pixels


def _bicubic(graph: Builder, image: ir.Value, size: ir.Value) -> ir.Value:
    """Pillow's filter of that name."""
    sizes = graph.op("Concat", graph.integers(1), size, graph.integers(3), axis=0)
    return graph.op(
        "Resize", image, None, None, sizes,
        mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1,
    )  # fmt: skip


def _crop(graph: Builder, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
    """The margins are whole pixels of the picture, where Pillow's may be fractions."""
    window = _largest_inside(graph, want, have)
    start = _half_of_difference(graph, have, window)
    end = graph.op("Sub", have, start)
    centre = graph.op("Slice", image, start, end, graph.integers(1, 2))
    return _squash(graph, centre, graph.op("Sub", end, start), want)


def _pad(graph: Builder, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
    inner = _largest_inside(graph, have, want)
    before = _half_of_difference(graph, want, inner)
    after = graph.op("Sub", graph.op("Sub", want, inner), before)
    zero = graph.integers(0)
    margins = graph.op("Concat", zero, before, zero, zero, after, zero, axis=0)
    return graph.op("Pad", _squash(graph, image, have, inner), margins)


def _largest_inside(graph: Builder, shape: ir.Value, frame: ir.Value) -> ir.Value:
    """The largest height and width that fit in `frame` and have the proportions of `shape`."""
    sides = graph.cast(shape, np.float64)  # so that halves round as they do in Python
    scale = graph.op("ReduceMin", graph.op("Div", graph.cast(frame, np.float64), sides))
    rounded = graph.cast(graph.op("Round", graph.op("Mul", sides, scale)), np.int64)
    return graph.op("Max", rounded, graph.integers(1))


def _half_of_difference(graph: Builder, outer: ir.Value, inner: ir.Value) -> ir.Value:
    return graph.op("Div", graph.op("Sub", outer, inner), graph.integers(2))
