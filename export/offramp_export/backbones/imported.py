"""What a source makes of a backbone: its graph, and whatever else it knows."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import onnx
import onnx_ir as ir

from offramp.images.framing import Framing
from offramp_export.graph.image_input import Size

_PREFIX = "offramp."


class Normalisation(TypedDict):
    """Network input = (pixels in 0..255, flipped to BGR if `bgr`, − mean) / std."""

    mean: list[float]
    std: list[float]
    bgr: bool


class Imported(NamedTuple):
    model: ir.Model
    layers: Mapping[str, str | None] | None = None  # in order, each with its tensor if it has one
    input_size: Size | None = None
    normalisation: Normalisation | None = None
    classes: Sequence[str] | None = None  # of its classifier
    framing: Framing | None = None  # with which that was tested

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> Imported:
        """Of any ONNX model. One that `save` wrote brings the rest back."""
        model = ir.from_proto(proto)
        notes = (model.metadata_props.get(_PREFIX + name, "null") for name in cls._fields[1:])
        layers, size, normalisation, classes, framing = map(json.loads, notes)
        size, framing = size and tuple(size), framing and Framing(*framing)
        return cls(model, layers, size, normalisation, classes, framing)

    def save(self, path: Path) -> None:
        for name in self._fields[1:]:
            if (known := getattr(self, name)) is not None:
                self.model.metadata_props[_PREFIX + name] = json.dumps(known)
        ir.save(self.model, path, "protobuf")
