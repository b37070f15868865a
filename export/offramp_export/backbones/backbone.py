"""A backbone: one ONNX graph with named cuts, and the recipe for its input."""

import bisect
import difflib
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp.devices import executors
from offramp.errors import BackboneError, UsageError
from offramp.images.framing import Framing
from offramp_export.backbones.batching import with_any_batch
from offramp_export.backbones.cuts import LAST, Cut, find_cuts, named_after
from offramp_export.backbones.imported import Imported, Normalisation
from offramp_export.backbones.scopes import layer_names
from offramp_export.backbones.specs import is_named
from offramp_export.backbones.standardising import standardise, widen_float16
from offramp_export.backbones.tokens import with_any_token_count
from offramp_export.graph.image_input import ImageInput, Size, find_image_input
from offramp_export.graph.probes import Probe, Shape
from offramp_export.graph.walking import SHAPE_READERS, name_of, nodes_behind, values_by_name

_USUAL_STRIDE = 32  # of a convolutional network, from its input to its last map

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

    shapes: dict[str, Shape]  # without the batch axis, of the cuts that can be reached
    shape_readings: dict[str, tuple[NDArray[np.int64], NDArray[np.int64]]]
    """Each Shape or Size node's output as (a, b), standing for a × batch size + b."""


@dataclass(eq=False)
class Backbone:
    spec: str
    model: ir.Model
    image: ImageInput
    size: Size  # native
    stride: int  # a smaller input should differ from the native one by a multiple of this
    cuts: list[Cut]
    batchable: bool
    layers: Mapping[str, str | None]  # every name in the original, in order, and its tensor
    normalisation: Normalisation | None  # what a named backbone brings
    classes: Sequence[str] | None = None
    framing: Framing | None = None
    prefix: str = ""  # of its exits' names, if it is one of several
    _geometries: dict[Size, Geometry | None] = field(default_factory=dict)

    @classmethod
    def of(cls, imported: Imported, spec: str, input_size: Size | None = None) -> Backbone:
        """The graph is used up: it is changed in place, to spare a copy of its weights."""
        model = imported.model
        layers = imported.layers or layer_names(model.graph)
        layers = {
            layer: tensor and _RENAMED.get(tensor, tensor) for layer, tensor in layers.items()
        }
        for tensor, value in ir.convenience.create_value_mapping(model.graph).items():
            value.name = _RENAMED.get(tensor, tensor)
        widen_float16(model)
        image = find_image_input(model.graph)
        size = input_size or image.size or imported.input_size
        if size is None:
            raise UsageError(f"{spec} does not fix its input size. Give --input-size, as in 224.")
        model = standardise(model, image)
        freed = with_any_batch(model, image, size)
        model, batchable = freed or model, freed is not None
        model, stride = with_any_token_count(model, image, size) or (model, _USUAL_STRIDE)
        cuts = named_after(layers, find_cuts(model, image, size, 2 if batchable else 1))
        brought = imported.normalisation, imported.classes, imported.framing
        return cls(spec, model, image, size, stride, cuts, batchable, layers, *brought)

    @property
    def name(self) -> str:
        """A file's is without its folder, since it goes into the model."""
        return self.spec if is_named(self.spec) else Path(self.spec).name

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
        known = {key: cut for cut in self.cuts for key in (cut.name, cut.tensor)}
        if cut := known.get(self.layers.get(name) or name):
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

    def reaches(self, cut: Cut, size: Size) -> bool:
        """Whether the graph runs that far at that size."""
        geometry = self.geometry(size)
        return size == self.size or bool(geometry and cut.tensor in geometry.shapes)

    def geometry(self, size: Size) -> Geometry | None:
        """Up to the first block that is bound to another size, or None if that is at the start."""
        if size not in self._geometries:
            self.measure([size])
        return self._geometries[size]

    def measure(self, sizes: Iterable[Size]) -> None:
        """Sizes that are measured together share their sessions, which are slow to open."""
        probe_to = lru_cache(2)(self._probe_to)
        for size in [size for size in sizes if size not in self._geometries]:
            up_to = cache(lambda count, size=size: self._geometry(probe_to(count), size))
            count = len(self.cuts)
            if not up_to(count):
                count = bisect.bisect(range(1, count), False, key=lambda each: not up_to(each))
            self._geometries[size] = up_to(count) if count else None

    def _geometry(self, probe: Probe, size: Size) -> Geometry | None:
        batch = 2 if self.batchable else 1
        try:
            shapes, one = probe.run(1, size)
            batch_shapes, two = probe.run(batch, size)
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

    def _probe_to(self, count: int) -> Probe:
        """For the first so many cuts."""
        tensors = [cut.tensor for cut in self.cuts[:count]]
        trunk = nodes_behind([values_by_name(self.model.graph)[tensors[-1]]])
        readers = (x for x in self.model.graph if x in trunk and x.op_type in SHAPE_READERS)
        return Probe(self.model, self.image, tensors, [name_of(x.outputs[0]) for x in readers])

    def _cuts_around(self, layer: str) -> list[str]:
        ends = {cut.tensor: cut.name for cut in self.cuts if cut.ends_block}
        tensors, position = list(self.layers.values()), list(self.layers).index(layer)
        before = [ends[tensor] for tensor in tensors[:position] if tensor in ends]
        after = [ends[tensor] for tensor in tensors[position:] if tensor in ends]
        return [*before[-1:], *after[:1]] or [LAST]
