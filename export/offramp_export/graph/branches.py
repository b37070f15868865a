"""An If node, built from two functions that each add the nodes of one side."""

from collections.abc import Callable, Sequence

from numpy.typing import DTypeLike
from onnx import GraphProto, helper

from offramp_export.graph.building import Builder, tensor_type

Branch = Callable[[], Sequence[str]]
"""Adds nodes to the builder, and names those of their outputs that are its results."""

ResultType = tuple[DTypeLike, int]
"""The type of a result's elements, and its rank."""


def choose(
    graph: Builder, condition: str, then: Branch, otherwise: Branch, types: Sequence[ResultType]
) -> Sequence[str]:
    """Add an If, and return the names of its outputs."""

    def body(branch: Branch) -> GraphProto:
        start = len(graph.nodes)
        results = [
            tensor_type(name, dtype, [graph.fresh_name("side") for _ in range(rank)])
            for name, (dtype, rank) in zip(branch(), types, strict=True)
        ]
        nodes, graph.nodes[start:] = graph.nodes[start:], []
        return helper.make_graph(nodes, graph.fresh_name("branch"), [], results)

    return graph.ops(
        len(types), "If", condition, then_branch=body(then), else_branch=body(otherwise)
    )
