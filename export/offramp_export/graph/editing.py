"""The few steps from which every change to a graph is made."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from offramp_export.graph.walking import inputs_of, nodes_behind, values_by_name, with_inner_nodes

_OUR_NAMES = re.compile(r"offramp/\w+_(\d+)")


def fresh_name(graph: ir.Graph, hint: str) -> str:
    if "names_given" not in graph.meta:  # a graph that was read from a file may have some of ours
        matches = filter(None, map(_OUR_NAMES.match, values_by_name(graph)))
        graph.meta["names_given"] = max((int(match[1]) for match in matches), default=0)
    graph.meta["names_given"] += 1
    return f"offramp/{hint}_{graph.meta['names_given']}"


def constant(graph: ir.Graph, contents: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
    tensor = ir.Tensor(np.asarray(contents, dtype, order="C"))
    value = ir.val(fresh_name(graph, "constant"), tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def new_node(
    graph: ir.Graph, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any],
    outputs: int = 1, domain: str = "",
) -> ir.Node:  # fmt: skip
    """With names that `graph` does not have yet. The caller gives it its place."""
    results = [ir.val(fresh_name(graph, op_type)) for _ in range(outputs)]
    return ir.node(
        op_type, inputs, attributes, domain=domain, outputs=results, name=results[0].name
    )


def insert(
    before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
) -> ir.Value:
    """Add a node and return its output."""
    assert before.graph is not None
    node = new_node(before.graph, op_type, inputs, attributes)
    before.prepend(node)
    return node.outputs[0]


def redirect(node: ir.Node, replacement: ir.Value) -> None:
    """Remove a node, and give its readers the replacement."""
    assert node.graph is not None
    if replacement.shape is None:
        replacement.shape, replacement.type = node.outputs[0].shape, node.outputs[0].type
    node.outputs[0].replace_all_uses_with(replacement, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def rewrite(node: ir.Node, replacement: ir.Value) -> None:
    """As `redirect`, for a new value with the same numbers, which therefore takes over the name."""
    replacement.name = node.outputs[0].name
    redirect(node, replacement)


def prune(graph: ir.Graph) -> None:
    """Remove the nodes and weights that no output needs."""
    needed = nodes_behind(graph.outputs)
    unneeded = [node for node in graph if node not in needed]
    for node in (inner for outer in unneeded for inner in with_inner_nodes(outer)):
        node.resize_inputs(0)
    graph.remove(unneeded)
    read = {*graph.outputs, *(value for node in graph for value in inputs_of(node))}
    for name in [name for name, weight in graph.initializers.items() if weight not in read]:
        del graph.initializers[name]
