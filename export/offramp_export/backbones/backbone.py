"""A backbone: one ONNX graph with named cuts, and the recipe for its input."""

import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from offramp.devices import executors
from offramp.errors import BackboneError, UsageError
from offramp.extras import needs_extra
from offramp_export.backbones.batching import with_any_batch
from offramp_export.backbones.cuts import LAST, Cut, find_cuts
from offramp_export.backbones.onnx_source import (
    ImageInput,
    find_image_input,
    read_onnx,
    standardise,
)
from offramp_export.graph.building import SHAPE_READERS, nodes_behind, rename
from offramp_export.graph.probes import Probe, Shape

Size = tuple[int, int]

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


@dataclass
class Backbone:
    name: str
    model: onnx.ModelProto
    image: ImageInput
    size: Size  # native
    cuts: list[Cut]
    batchable: bool
    layers: Mapping[str, str | None]  # every name in the original, in order, and its tensor
    normalisation: Mapping[str, object] | None  # what a named backbone brings
    _geometries: dict[Size, Geometry | None] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """Of the computation up to the last cut."""
        return hashlib.sha256(
            "".join(self._digests[c.tensor] for c in self.cuts).encode()
        ).hexdigest()

    @property
    def classifier_digest(self) -> str:
        return self._digests[self.model.graph.output[0].name]

    @cached_property
    def _digests(self) -> dict[str, str]:
        """Of each tensor's computation, whatever names a converter happened on."""
        numbers = {self.image.name: "image"}
        for weight in self.model.graph.initializer:
            values = onnx.numpy_helper.to_array(weight)
            numbers[weight.name] = f"{values.shape}{hashlib.sha256(values.tobytes()).hexdigest()}"
        for node in self.model.graph.node:
            attributes = sorted(attribute.SerializeToString() for attribute in node.attribute)
            recipe = (node.op_type, [numbers.get(name) for name in node.input], attributes)
            number = hashlib.sha256(repr(recipe).encode()).hexdigest()
            numbers.update({name: f"{number}:{i}" for i, name in enumerate(node.output)})
        return numbers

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
        trunk = nodes_behind(self.model.graph.node, [self.cuts[-1].tensor])
        inside = {self.image.name, *(name for node in trunk for name in node.output)}
        readings = [
            node.output[0]
            for node in self.model.graph.node
            if node.op_type in SHAPE_READERS and node.input[0] in inside
        ]
        return Probe(self.model, self.image, [cut.tensor for cut in self.cuts], readings)

    def _cuts_around(self, layer: str) -> list[str]:
        ends = {cut.tensor: cut.name for cut in self.cuts if cut.ends_block}
        tensors, position = list(self.layers.values()), list(self.layers).index(layer)
        before = [ends[tensor] for tensor in tensors[:position] if tensor in ends]
        after = [ends[tensor] for tensor in tensors[position:] if tensor in ends]
        return [*before[-1:], *after[:1]] or [LAST]


def is_named(spec: str) -> bool:
    """As opposed to a path."""
    return spec.startswith("keras:") or "://" in spec


def load_backbone(spec: str | Path, input_size: Size | None = None) -> Backbone:
    """Load a Keras application or preset, a Keras file, a SavedModel or an ONNX file."""
    spec, named = str(spec), is_named(str(spec))
    if not named and not Path(spec).exists():
        raise BackboneError(
            f"There is no file {spec}. A backbone is an .onnx, .keras or .h5 file, a SavedModel "
            "folder, keras:APPLICATION or hf://OWNER/PRESET."
        )
    suffix = "" if named else Path(spec).suffix.lower()
    if suffix in (".ckpt", ".pt", ".pt2", ".pth", ".safetensors"):
        raise BackboneError(
            f"{spec} looks like a PyTorch file. Write an .onnx file with torch.onnx.export, "
            "as docs/backbones.md shows."
        )
    if suffix == ".onnx":
        model = read_onnx(Path(spec))
    else:
        with needs_extra("tensorflow"):
            from offramp_export.backbones.keras_source import convert
        model = convert(spec, input_size)
    return from_onnx(model, spec if named else Path(spec).name, input_size)


def from_onnx(model: onnx.ModelProto, name: str, input_size: Size | None = None) -> Backbone:
    """`model` is used up: it is changed in place, to spare a copy of its weights."""
    notes = {
        entry.key.removeprefix("offramp."): json.loads(entry.value)
        for entry in model.metadata_props
        if entry.key.startswith("offramp.")
    }
    layers = notes.get("layers") or {
        alias: node.output[0]
        for node in model.graph.node
        for alias in filter(None, (node.output[0], node.name))
    }
    layers = {layer: _RENAMED.get(tensor, tensor) for layer, tensor in layers.items()}
    rename(model.graph, _RENAMED)
    image = find_image_input(model)
    size = input_size or image.size or tuple(notes.get("input_size", ()))
    if len(size) != 2:
        raise UsageError("The backbone does not fix its input size. Give --input-size, as in 224.")
    model = standardise(model, image)
    freed = with_any_batch(model, image, size)
    model, batchable = freed or model, freed is not None
    first_names = {tensor: layer for layer, tensor in reversed(layers.items())}
    cuts = find_cuts(model, image, size, 2 if batchable else 1)
    cuts = [replace(cut, name=first_names.get(cut.tensor, cut.tensor)) for cut in cuts]
    return Backbone(name, model, image, size, cuts, batchable, layers, notes.get("normalisation"))
