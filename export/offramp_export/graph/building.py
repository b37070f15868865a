"""A graph under construction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from offramp_export.graph.editing import constant, fresh_name, new_node, prune
from offramp_export.graph.walking import name_of, values_by_name

OPSET, IR_VERSION = 18, 8
ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 3

Dimensions = Sequence[int | str]


def data_type(dtype: DTypeLike) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def typed(value: ir.Value, dtype: DTypeLike, shape: Dimensions | None = None) -> ir.Value:
    """ONNX Runtime works out the type of an output that has none. Other tools do not."""
    value.type = ir.TensorType(data_type(dtype))
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def input_value(name: str, dtype: DTypeLike, shape: Dimensions) -> ir.Value:
    return typed(ir.val(name), dtype, shape)


class Builder:
    """It starts empty, or as a copy of `source` that shares its weights."""

    def __init__(self, source: ir.Model | None = None) -> None:
        empty = ir.Graph([], [], nodes=[], opset_imports={"": OPSET})
        self.graph = source.graph.clone() if source else empty
        self.ir_version = source.ir_version if source else IR_VERSION
        self.source_inputs, self._values = list(self.graph.inputs), values_by_name(self.graph)
        self.graph.outputs.clear()

    def __getitem__(self, name: str) -> ir.Value:
        """A value of the source, or what has replaced it."""
        return self._values[name]

    def op(
        self, op_type: str, *inputs: ir.Value | None, name: str | None = None, **attributes: Any
    ) -> ir.Value:
        """Add a node, and return its output."""
        (output,) = self.ops(1, op_type, *inputs, **attributes)
        output.name = name or output.name
        return output

    def ops(
        self, count: int, op_type: str, *inputs: ir.Value | None, domain: str = "",
        **attributes: Any,
    ) -> Sequence[ir.Value]:  # fmt: skip
        """Add a node that has several outputs."""
        node = new_node(self.graph, op_type, inputs, attributes, count, domain)
        self.graph.append(node)
        return node.outputs

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        return constant(self.graph, value, dtype)

    def integers(self, *values: int) -> ir.Value:
        return self.constant(values, np.int64)

    def cast(self, tensor: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self.op("Cast", tensor, to=int(data_type(dtype)))

    def fresh_name(self, hint: str) -> str:
        return fresh_name(self.graph, hint)

    def replace(self, name: str, new: ir.Value) -> None:
        """Let a new value stand for one of the source's, under its name."""
        old = self._values[name]
        old.replace_all_uses_with(new)
        old.name, new.name, self._values[name] = self.fresh_name("replaced"), name, new

    def model(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        """End the building. The model has only the nodes and weights that its outputs need."""
        graph = self.graph
        graph.inputs.clear()
        graph.inputs.extend(inputs)
        graph.outputs.extend(outputs)
        prune(graph)
        graph.sort()
        domains = {"", *(node.domain for node in graph.all_nodes())}
        opsets = {ML_DOMAIN: _ML_OPSET} | graph.opset_imports
        graph.opset_imports.clear()
        graph.opset_imports.update({x: version for x, version in opsets.items() if x in domains})
        graph.name = "offramp"
        return ir.Model(graph, ir_version=self.ir_version, producer_name="offramp")


def with_outputs(model: ir.Model, names: Sequence[str] | None = None) -> ir.Model:
    """A copy of the part of a model that computes some tensors, or else its own outputs."""
    graph, names = Builder(model), names or [name_of(value) for value in model.graph.outputs]
    return graph.model(graph.source_inputs, [graph[name] for name in names])
