"""A backbone: one ONNX graph with named cuts, and the recipe for its input."""

import difflib
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp.devices import executors
from offramp.errors import BackboneError, UsageError
from offramp_export.backbones.batching import with_any_batch
from offramp_export.backbones.cuts import LAST, Cut, find_cuts
from offramp_export.backbones.imported import Imported, Normalisation
from offramp_export.backbones.standardising import standardise, widen_float16
from offramp_export.graph.image_input import ImageInput, Size, find_image_input
from offramp_export.graph.probes import Probe, Shape
from offramp_export.graph.walking import SHAPE_READERS, name_of, nodes_behind, values_by_name

# A stage's inputs and outputs have names that a backbone's own tensors may have too.
_RENAMED = {
    name: f"backbone/{name}"
    for name in (
        executors.IMAGE,
        executors.ACTIVATION,
        executors.EARLIER_SCORES,
        executors.SCORES,
        executors.CONFIDENCE,
        executors.NEXT_ACTIVATION,
    )
}


class Geometry(NamedTuple):
    """What a stage must know about the backbone at one input size."""

    shapes: dict[str, Shape]  # of each cut's tensor, without the batch axis
    shape_readings: dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]]
    """Each Shape or Size node's output as (a, b), standing for a × batch size + b."""


@dataclass(eq=False)
class Backbone:
    name: str
    model: ir.Model
    image: ImageInput
    size: Size  # native
    cuts: list[Cut]
    batchable: bool
    layers: Mapping[str, str | None]  # every name in the original, in order, and its tensor
    normalisation: Normalisation | None  # what a named backbone brings
    _geometries: dict[Size, Geometry | None] = field(default_factory=dict)

    @classmethod
    def of(cls, imported: Imported, name: str, input_size: Size | None = None) -> "Backbone":
        """The graph is used up: it is changed in place, to spare a copy of its weights."""
        model = imported.model
        layers = imported.layers or {
            alias: node.outputs[0].name
            for node in model.graph
            for alias in filter(None, (node.outputs[0].name, node.name))
        }
        layers = {
            layer: tensor and _RENAMED.get(tensor, tensor) for layer, tensor in layers.items()
        }
        for tensor, value in ir.convenience.create_value_mapping(model.graph).items():
            value.name = _RENAMED.get(tensor, tensor)
        widen_float16(model)
        image = find_image_input(model.graph)
        size = input_size or image.size or imported.input_size
        if size is None:
            raise UsageError(f"{name} does not fix its input size. Give --input-size, as in 224.")
        model = standardise(model, image)
        freed = with_any_batch(model, image, size)
        model, batchable = freed or model, freed is not None
        first_names = {tensor: layer for layer, tensor in reversed(layers.items())}
        cuts = find_cuts(model, image, size, 2 if batchable else 1)
        cuts = [replace(cut, name=first_names.get(cut.tensor, cut.tensor)) for cut in cuts]
        return cls(name, model, image, size, cuts, batchable, layers, imported.normalisation)

    @cached_property
    def digest(self) -> str:
        """Of the computation up to the last cut."""
        return hashlib.sha256(
            "".join(self._digests[c.tensor] for c in self.cuts).encode()
        ).hexdigest()

    def digest_at(self, cut: Cut) -> str:
        return self._digests[cut.tensor]

    @cached_property
    def _digests(self) -> dict[str, str]:
        """Of each tensor's computation, whatever names a converter happened on."""
        numbers: dict[ir.Value | None, str] = {self.model.graph.inputs[0]: "image"}
        for weight in self.model.graph.initializers.values():
            assert weight.const_value is not None
            content = hashlib.sha256(weight.const_value.tobytes()).hexdigest()
            numbers[weight] = f"{weight.const_value.shape}{content}"
        for node in self.model.graph:
            attributes = sorted(
                ir.to_proto(x).SerializeToString() for x in node.attributes.values()
            )
            recipe = (node.op_type, [numbers.get(value) for value in node.inputs], attributes)
            number = hashlib.sha256(repr(recipe).encode()).hexdigest()
            numbers.update({value: f"{number}:{i}" for i, value in enumerate(node.outputs)})
        return {value.name: number for value, number in numbers.items() if value and value.name}

    def cut(self, name: str) -> Cut:
        if name == LAST:
            return self.cuts[-1]
        by_tensor = {cut.tensor: cut for cut in self.cuts}
        if cut := by_tensor.get(self.layers.get(name) or name):
            return cut
        if name in self.layers:
            problem = f"The network does not split at {name!r}: it lies inside a block or a head."
            nearest = self._cuts_around(name)
        else:
            problem = f"The backbone has no layer {name!r}."
            nearest = difflib.get_close_matches(name, [cut.name for cut in self.cuts], 3, 0)
        raise UsageError(
            f"{problem} Nearest valid exits: {', '.join(nearest)}. `offramp exits` lists them all."
        )

    def scaled(self, side: int) -> Size:
        """The input size with the native shape whose shorter side is `side`."""
        height, width = (round(length * side / min(self.size)) for length in self.size)
        return height, width

    def geometry(self, size: Size) -> Geometry | None:
        """None if the graph cannot take that size."""
        if size not in self._geometries:
            self._geometries[size] = self._measure(size)
        return self._geometries[size]

    def _measure(self, size: Size) -> Geometry | None:
        batch = 2 if self.batchable else 1
        try:
            shapes, one = self._probe.run(1, size)
            batch_shapes, two = self._probe.run(batch, size)
        except BackboneError:
            return None
        if any(
            0 in shape or batch_shapes[name] != (batch, *shape[1:])
            for name, shape in shapes.items()
        ):
            return None
        slopes = {name: np.subtract(two[name], one[name], dtype=np.int64) for name in one}
        readings = {name: (slope, one[name] - slope) for name, slope in slopes.items()}
        return Geometry({name: shape[1:] for name, shape in shapes.items()}, readings)

    @cached_property
    def _probe(self) -> Probe:
        trunk = nodes_behind([values_by_name(self.model.graph)[self.cuts[-1].tensor]])
        readings = [name_of(node.outputs[0]) for node in trunk if node.op_type in SHAPE_READERS]
        return Probe(self.model, self.image, [cut.tensor for cut in self.cuts], readings)

    def _cuts_around(self, layer: str) -> list[str]:
        ends = {cut.tensor: cut.name for cut in self.cuts if cut.ends_block}
        tensors, position = list(self.layers.values()), list(self.layers).index(layer)
        before = [ends[tensor] for tensor in tensors[:position] if tensor in ends]
        after = [ends[tensor] for tensor in tensors[position:] if tensor in ends]
        return [*before[-1:], *after[:1]] or [LAST]
