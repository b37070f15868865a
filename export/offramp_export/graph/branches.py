"""If and Scan nodes, built from functions that add the nodes inside them."""

from collections.abc import Callable, Mapping, Sequence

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
    first, second = (_body(graph, [], branch, types) for branch in (then, otherwise))
    return graph.ops(len(types), "If", condition, then_branch=first, else_branch=second)


def for_each(
    graph: Builder, step: Callable[..., ir.Value], tensors: Mapping[ir.Value, ResultType],
    result: ResultType,
) -> ir.Value:  # fmt: skip
    """Add a Scan, which stacks what `step` makes of each slice. The types are those of slices."""
    slices = [_typed(graph, ir.val(graph.fresh_name("slice")), each) for each in tensors.values()]
    body = _body(graph, slices, lambda: [step(*slices)], [result])
    return graph.op("Scan", *tensors, body=body, num_scan_inputs=len(tensors))


def _body(
    graph: Builder, inputs: Sequence[ir.Value], branch: Branch, types: Sequence[ResultType]
) -> ir.Graph:
    start = len(graph.graph)
    results = [_typed(graph, *each) for each in zip(branch(), types, strict=True)]
    nodes = list(graph.graph)[start:]
    graph.graph.remove(nodes)
    return ir.Graph(inputs, results, nodes=nodes, name=graph.fresh_name("branch"))


def _typed(graph: Builder, value: ir.Value, kind: ResultType) -> ir.Value:
    dtype, rank = kind
    return typed(value, dtype, [graph.fresh_name("side") for _ in range(rank)])
