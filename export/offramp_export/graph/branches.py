"""An If node, built from two functions that each add the nodes of one side."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from numpy.typing import DTypeLike

from offramp_export.graph.building import Builder, typed

Branch = Callable[[], Sequence[ir.Value]]
"""Adds nodes to the builder, and returns those of their outputs that are its results."""

ResultType = tuple[DTypeLike, int]
"""The type of a result's elements, and its rank."""


def choose(
    graph: Builder, condition: ir.Value, then: Branch, otherwise: Branch,
    types: Sequence[ResultType],
) -> Sequence[ir.Value]:  # fmt: skip
    """Add an If, and return its outputs."""

    def body(branch: Branch) -> ir.Graph:
        start = len(graph.graph)
        results = [
            typed(value, dtype, [graph.fresh_name("side") for _ in range(rank)])
            for value, (dtype, rank) in zip(branch(), types, strict=True)
        ]
        nodes = list(graph.graph)[start:]
        graph.graph.remove(nodes)
        return ir.Graph([], results, nodes=nodes, name=graph.fresh_name("branch"))

    return graph.ops(
        len(types), "If", condition, then_branch=body(then), else_branch=body(otherwise)
    )
