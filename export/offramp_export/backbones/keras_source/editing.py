"""The few steps from which the graph rewrites are made."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray


def array(value: ir.Value | None) -> NDArray[Any] | None:
    """A constant's contents, or None for anything else."""
    return value.const_value.numpy() if value and value.const_value is not None else None


def constant(graph: ir.Graph, contents: NDArray[Any]) -> ir.Value:
    """Add an initialiser. None may be removed until the rewrites end: their count names them."""
    name = f"constant_{len(graph.initializers)}"
    tensor = ir.tensor(contents.copy(), name=name)
    value = ir.val(name, tensor.dtype, contents.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def insert(
    before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """Add a node and return its output."""
    node = ir.node(op_type, inputs, attributes)
    before.prepend(node)
    return node.outputs[0]


def redirect(node: ir.Node, replacement: ir.Value) -> None:
    """Remove a node, and give its readers the replacement."""
    assert node.graph is not None
    if replacement.shape is None:
        replacement.shape, replacement.type = node.outputs[0].shape, node.outputs[0].type
    node.outputs[0].replace_all_uses_with(replacement, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that makes the value, if it is of this type."""
    node = value.producer() if value else None
    return node if node and node.op_type == op_type else None
