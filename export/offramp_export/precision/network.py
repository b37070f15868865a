"""A backbone in one precision, with the recipe for its input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp.format.metadata import Recipe
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.walking import name_of, producer, values_by_name


class Crossing(NamedTuple):
    """The tensor that crosses a cut."""

    name: str
    dtype: np.dtype[np.generic]
    quantisation: Sequence[str] = ()  # the names of its scale and zero point, if it is INT8


@dataclass(frozen=True)
class Network:
    backbone: Backbone
    recipe: Recipe  # its size is the one that the host decodes to
    precision: str
    model: ir.Model  # one graph, whatever the input size
    digest: str  # equal digests compute the same from the same pixels

    @property
    def input_dtype(self) -> np.dtype[np.generic]:
        dtype = self.model.graph.inputs[0].dtype
        assert dtype is not None
        return dtype.numpy()

    def crossing(self, cut: Cut) -> Crossing:
        name = f"{cut.tensor}_QuantizeLinear_Output"  # as ONNX Runtime's quantiser has it
        if node := producer(self._values.get(name), "QuantizeLinear"):
            return Crossing(name, np.dtype(np.uint8), [name_of(each) for each in node.inputs[1:]])
        return Crossing(cut.tensor, np.dtype("float16" if self.precision == "fp16" else "float32"))

    @cached_property
    def _values(self) -> dict[str, ir.Value]:
        return values_by_name(self.model.graph)
