"""The one graph builder: a stretch of a lane, with pooled features wherever they are wanted.

Feature extraction, timing and the final stages all use it, so they compute the same numbers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp.devices.executors import (
    ACTIVATION,
    CONFIDENCE,
    EARLIER_SCORES,
    IMAGE,
    NEXT_ACTIVATION,
    SCORES,
)
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.building import Builder, Dimensions, input_value, typed
from offramp_export.graph.image_input import Size
from offramp_export.graph.walking import array, name_of, nodes_behind, values_by_name
from offramp_export.lanes.exits import Exit, Lane, from_image
from offramp_export.lanes.pooling import POOLINGS
from offramp_export.lanes.preparing import prepared
from offramp_export.lanes.stem import group_stem_pixels
from offramp_export.precision.network import Network


class Slice(Builder):
    """A network at one input size, from the image or from the cut `start`."""

    def __init__(self, network: Network, size: Size, start: Cut | None = None) -> None:
        super().__init__(network.model)
        self.lane, self._network = Lane(network.backbone, size, network.precision), network
        self._batch: str | int = "batch" if network.backbone.batchable else 1
        self._maps: dict[Cut, ir.Value] = {}
        self._features: dict[tuple[Cut, str], ir.Value] = {}
        if start is None:
            image = input_value(IMAGE, np.uint8, [self._batch, *network.recipe.size, 3])
            self.inputs = [image]
            self.replace(network.backbone.image.name, prepared(self, image, network, size))
            group_stem_pixels(self, self[network.backbone.image.name], size, network.precision)
        else:
            name, dtype, _ = network.crossing(start)
            self.inputs = [input_value(ACTIVATION, dtype, self._shape_at(start))]
            undo = np.argsort(start.to_channels_last).tolist()
            self.replace(name, self.op("Transpose", *self.inputs, perm=undo))
        self._fix_shape_readings()

    def features(self, cut: Cut, pooling: str) -> ir.Value:
        if (cut, pooling) not in self._features:
            pooled = POOLINGS[pooling].add(self, self._map_at(cut), self.lane.dimensions(cut))
            self._features[cut, pooling] = pooled
        return self._features[cut, pooling]

    def earlier_scores(self, class_count: int) -> ir.Value:
        """Take the previous stage's scores as an input too."""
        self.inputs.append(input_value(EARLIER_SCORES, np.float32, [self._batch, class_count]))
        return self.inputs[-1]

    def answer(self, scores: ir.Value, confidence: ir.Value, class_count: int) -> list[ir.Value]:
        """The outputs that every stage has."""
        return [
            typed(self.op("Identity", scores, name=SCORES), np.float32, [self._batch, class_count]),
            typed(self.op("Identity", confidence, name=CONFIDENCE), np.float32, [self._batch]),
        ]

    def hand_over(self, cut: Cut) -> ir.Value:
        """The activation at a cut as an output, in its own precision.

        It goes channels last, as the INT8 and CUDA kernels hold it, so that ONNX Runtime cancels
        this Transpose and the next stage's against its own.
        """
        name, dtype, _ = self._network.crossing(cut)
        output = self.op("Transpose", self[name], perm=cut.to_channels_last, name=NEXT_ACTIVATION)
        return typed(output, dtype, self._shape_at(cut))

    def giving(self, outputs: Sequence[ir.Value]) -> ir.Model:
        return self.model(self.inputs, outputs)

    def _map_at(self, cut: Cut) -> ir.Value:
        """In float32, since sums overflow in FP16, and with its channels last."""
        if cut not in self._maps:
            name, _, quantisation = self._network.crossing(cut)
            if cut.is_flat:  # a classifier's scores, which may have axes of size 1 or none
                scores = self[name] if self.lane.precision == "fp32" else self._classified()
                tensor = self.op("Reshape", scores, self.integers(-1, *cut.shape))
            else:
                tensor = self.op("Transpose", self[name], perm=cut.to_channels_last)
            if quantisation:
                tensor = self.op("DequantizeLinear", tensor, *(self[x] for x in quantisation))
            self._maps[cut] = self.cast(tensor, np.float32)
        return self._maps[cut]

    def _classified(self) -> ir.Value:
        """The backbone's own classifier, in FP32, on the last map of another precision."""
        backbone = self.lane.backbone
        source, last = backbone.model.graph, backbone.cuts[-1]
        start = values_by_name(source)[last.tensor]
        undo = np.argsort(last.to_channels_last).tolist()
        copies = {start: self.op("Transpose", self._map_at(last), perm=undo)}

        def copy_of(value: ir.Value | None) -> ir.Value | None:
            if (weight := array(value)) is not None:
                return self.constant(weight, weight.dtype)
            return value and (copies.get(value) or self[name_of(value)])

        head = nodes_behind(source.outputs) - nodes_behind([start])
        for node in (node for node in source if node in head):
            inputs = map(copy_of, node.inputs)
            made = self.ops(len(node.outputs), node.op_type, *inputs, domain=node.domain)
            made[0].producer().attributes.update(node.attributes)  # type: ignore[union-attr]
            copies.update(zip(node.outputs, made, strict=True))
        return copies[source.outputs[0]]

    def _fix_shape_readings(self) -> None:
        """A Shape node may read a tensor from before the cut, so each becomes its known value."""
        batch = self.op("Squeeze", self.op("Shape", self.inputs[0], end=1))
        for name, (slope, offset) in self.lane.geometry.shape_readings.items():
            value = self.constant(offset, np.int64)
            if slope.any():
                value = self.op("Add", self.op("Mul", batch, self.constant(slope, np.int64)), value)
            self.replace(name, value)

    def _shape_at(self, cut: Cut) -> Dimensions:
        return [self._batch, *self.lane.dimensions(cut)]


Ending = Callable[[Slice], list[ir.Value]]
"""Adds a stage's head, and returns its `answer`."""


class Stretch(NamedTuple):
    """The part of a lane that one stage runs."""

    start: Cut | None  # None for the image
    exit: Exit
    hands_over: bool

    def graph(self, network: Network, ending: Ending) -> ir.Model:
        graph = Slice(network, self.exit.lane.size, self.start)
        handed = [graph.hand_over(self.exit.cut)] if self.hands_over else []
        return graph.giving([*ending(graph), *handed])


def stretches(exits: Sequence[Exit]) -> list[Stretch]:
    restarts = [*from_image(exits), True]
    return [
        Stretch(None if restarts[index] else exits[index - 1].cut, exit, not restarts[index + 1])
        for index, exit in enumerate(exits)
    ]


def stage_graphs(
    network_of: Callable[[Lane], Network], exits: Sequence[Exit], endings: Sequence[Ending]
) -> list[ir.Model]:
    stages = zip(stretches(exits), endings, strict=True)
    return [stretch.graph(network_of(stretch.exit.lane), ending) for stretch, ending in stages]
