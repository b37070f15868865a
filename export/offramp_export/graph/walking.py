"""Reading a graph: what its nodes take, what its values hold, and what they depend on."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

SHAPE_READERS = ("Shape", "Size")  # they depend on a tensor's form, not on its values


def array(value: ir.Value | None) -> NDArray[Any] | None:
    """A constant's contents, or None for anything else."""
    return value.const_value.numpy() if value and value.const_value is not None else None


def producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that makes the value, if it is of this type."""
    node = value.producer() if value else None
    return node if node and node.op_type == op_type else None


def name_of(value: ir.Value | None) -> str:
    assert value and value.name, "every value is named when it is read or made"
    return value.name


def values_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return ir.convenience.create_value_mapping(graph, include_subgraphs=False)


def with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and those of its branches or its body."""
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def inputs_of(node: ir.Node) -> Iterator[ir.Value]:
    """Every value that the node reads, those that its subgraphs read included."""
    return (value for each in with_inner_nodes(node) for value in each.inputs if value)


def nodes_behind(outputs: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes that it takes to compute some values."""
    found: set[ir.Node] = set()
    pending = list(outputs)
    while pending:
        if (node := pending.pop().producer()) and node not in found:
            found.add(node)
            pending += inputs_of(node)
    return found


def serialised(model: ir.Model) -> bytes:
    return bytes(ir.to_proto(model).SerializeToString())
