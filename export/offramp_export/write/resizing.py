"""What `offramp.images.framing` does to a picture's size, in ONNX operators."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from offramp.format.metadata import Recipe
from offramp_export.graph.branches import choose
from offramp_export.graph.building import Builder
from offramp_export.write.filtering import BICUBIC, BILINEAR, with_height, with_width

_FILTERS = {"fast": BICUBIC, "bicubic": BICUBIC, "bilinear": BILINEAR}


def fit_image(graph: Builder, image: ir.Value, recipe: Recipe) -> ir.Value:
    """Bring uint8 pixels, 1 × height × width × 3, to the recipe's size."""
    have, want = graph.op("Shape", image, start=1, end=3), graph.integers(*recipe.size)
    fitter = _Fitter(graph, recipe)
    if not recipe.framing.keeps_all:
        return fitter.fit(image, have, want)
    gap = graph.op("ReduceMax", graph.op("Abs", graph.op("Sub", have, want)))
    (pixels,) = choose(
        graph,
        graph.cast(gap, bool),
        lambda: [fitter.fit(image, have, want)],
        lambda: [graph.op("Identity", image)],
        [(np.uint8, 4)],
    )
    return pixels


@dataclass
class _Fitter:
    """Sizes are tensors of a height and a width."""

    graph: Builder
    recipe: Recipe

    def fit(self, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
        graph, framing = self.graph, self.recipe.framing
        if framing.fit == "crop" and framing.crop_fraction is None:
            return self._crop_first(image, have, want)
        whole = graph.integers(*map(framing.before_cropping, self.recipe.size))
        if framing.fit != "squash":
            whole = self._scaled(have, whole, covering=framing.fit == "crop")
        pixels = self._squash(image, have, whole)
        if framing.crop_fraction is not None:
            kept = graph.op("Min", whole, want)
            margin = graph.cast(graph.op("Sub", whole, kept), np.float32)
            half = graph.op("Round", graph.op("Mul", margin, graph.constant(0.5)))
            start = graph.cast(half, np.int64)
            end = graph.op("Add", start, kept)
            pixels, whole = graph.op("Slice", pixels, start, end, graph.integers(1, 2)), kept
        return self._pad(pixels, whole, want) if framing.fit == "pad" else pixels

    def _squash(self, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
        """Resize one axis after the other in the runtime's order, as each pass rounds.

        The fast filter starts with the height. Pillow 13 does only if that loses rows, and more
        than twice as many as the width loses columns.
        """
        graph, kernel = self.graph, _FILTERS[self.recipe.interpolation]
        height, width = self._sides(want)
        down = partial(with_height, graph, height=height, kernel=kernel)
        across = partial(with_width, graph, width=width, kernel=kernel)
        rows = graph.op("Flatten", image, axis=2)
        if self.recipe.interpolation == "fast":
            rows = across(down(rows))
        else:
            lost_rows, lost_columns = self._sides(graph.op("Sub", have, want))
            limit = graph.op("Max", graph.op("Add", lost_columns, lost_columns), graph.integers(0))
            (rows,) = choose(
                graph,
                graph.op("Greater", lost_rows, limit),
                lambda: [across(down(rows))],
                lambda: [down(across(rows))],
                [(np.uint8, 2)],
            )
        shape = graph.op("Concat", graph.integers(1), want, graph.integers(3), axis=0)
        return graph.op("Reshape", rows, shape)

    def _sides(self, size: ir.Value) -> list[ir.Value]:
        return [self.graph.op("Gather", size, self.graph.integers(axis)) for axis in (0, 1)]

    def _crop_first(self, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
        """The margins are whole pixels of the picture, where Pillow's may be fractions."""
        graph = self.graph
        start = self._half_of_difference(have, self._scaled(want, have))
        end = graph.op("Sub", have, start)
        centre = graph.op("Slice", image, start, end, graph.integers(1, 2))
        return self._squash(centre, graph.op("Sub", end, start), want)

    def _pad(self, image: ir.Value, have: ir.Value, want: ir.Value) -> ir.Value:
        graph, before = self.graph, self._half_of_difference(want, have)
        after, zero = graph.op("Sub", graph.op("Sub", want, have), before), graph.integers(0)
        margins = graph.op("Concat", zero, before, zero, zero, after, zero, axis=0)
        return graph.op("Pad", image, margins)

    def _scaled(self, shape: ir.Value, frame: ir.Value, covering: bool = False) -> ir.Value:
        """`shape` in its own proportions, so that it just fits in `frame`, or just covers it."""
        graph = self.graph
        sides = graph.cast(shape, np.float64)  # so that it rounds as it does in Python
        scales = graph.op("Div", graph.cast(frame, np.float64), sides)
        exact = graph.op("Mul", sides, graph.op("ReduceMax" if covering else "ReduceMin", scales))
        if covering:
            return graph.cast(graph.op("Add", exact, graph.constant(1e-6, np.float64)), np.int64)
        return graph.op("Max", graph.cast(graph.op("Round", exact), np.int64), graph.integers(1))

    def _half_of_difference(self, outer: ir.Value, inner: ir.Value) -> ir.Value:
        return self.graph.op("Div", self.graph.op("Sub", outer, inner), self.graph.integers(2))
