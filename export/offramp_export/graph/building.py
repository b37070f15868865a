"""Walking and assembling ONNX graphs."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 18, 8
ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 3
SHAPE_READERS = ("Shape", "Size")  # they depend on a tensor's form, not on its values


def inputs_of(node: onnx.NodeProto) -> Iterator[str]:
    """Every tensor that the node reads, those that its subgraphs capture included."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.HasField("g"):
            body = attribute.g
            own = {value.name for value in (*body.input, *body.initializer)}
            own.update(name for inner in body.node for name in inner.output)
            read = [name for inner in body.node for name in inputs_of(inner)]
            read += [value.name for value in body.output]
            yield from (name for name in read if name not in own)


def nodes_behind(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """The nodes, in order, that it takes to compute `outputs` when `given` are at hand."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if any(name in wanted and name not in given for name in node.output):
            kept.append(node)
            wanted.update(inputs_of(node))
    return kept[::-1]


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(name, name) for name in tensors]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename(attribute.g, names)


def tensor_type(
    name: str, dtype: DTypeLike, shape: Sequence[int | str] | None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def untyped(name: str) -> onnx.ValueInfoProto:
    """An output whose type ONNX Runtime is left to work out."""
    return onnx.ValueInfoProto(name=name)


class Builder:
    """Collects new nodes, and nodes of `source`, into a model."""

    def __init__(self, source: onnx.ModelProto, prefix: str = "offramp") -> None:
        """New names start with `prefix`, which those of `source` must not."""
        self.source, self._prefix = source, prefix
        self.nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._count = 0

    def op(self, op_type: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        output = name or self.fresh_name(op_type)
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def ops(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        """Add a node that has several outputs."""
        outputs = [self.fresh_name(op_type) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = self.fresh_name("constant")
        self._constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def cast(self, tensor: str, dtype: DTypeLike, name: str | None = None) -> str:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.op("Cast", tensor, name=name, to=to)

    def fresh_name(self, hint: str) -> str:
        self._count += 1
        return f"{self._prefix}/{hint}_{self._count}"

    def model(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """The model, with only the nodes and weights that its outputs need."""
        nodes = nodes_behind(self.nodes, (value.name for value in outputs))
        read = {name for node in nodes for name in inputs_of(node)}
        weights = (*self.source.graph.initializer, *self._constants)
        domains = {"", *(node.domain for node in nodes)}
        opsets = {ML_DOMAIN: _ML_OPSET} | {x.domain: x.version for x in self.source.opset_import}
        model = helper.make_model(
            helper.make_graph(nodes, "offramp", inputs, outputs),
            opset_imports=[helper.make_opsetid(*x) for x in opsets.items() if x[0] in domains],
            ir_version=self.source.ir_version,
            producer_name="offramp",
        )
        model.graph.initializer.extend(weight for weight in weights if weight.name in read)
        return model


def with_outputs(model: onnx.ModelProto, outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
    """The part of a model that computes other outputs."""
    builder = Builder(model)
    builder.nodes.extend(model.graph.node)
    return builder.model(model.graph.input, outputs)
