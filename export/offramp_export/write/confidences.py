"""A stage's confidence as ONNX nodes: the measures of `CONFIDENCES`, and `Familiarity`."""

from collections.abc import Callable

import onnx_ir as ir

from offramp_calibrate.familiarity import UNFAMILIAR, Familiarity
from offramp_export.graph.building import Builder
from offramp_export.lanes.linear import margin, unit_length


def _top(graph: Builder, scores: ir.Value) -> ir.Value:
    return graph.op("ReduceMax", scores, graph.integers(1), keepdims=0)


def _posterior(graph: Builder, scores: ir.Value) -> ir.Value:
    return _top(graph, graph.op("Softmax", scores))


def _negative_entropy(graph: Builder, scores: ir.Value) -> ir.Value:
    terms = graph.op("Mul", graph.op("Softmax", scores), graph.op("LogSoftmax", scores))
    return graph.op("ReduceSum", terms, graph.integers(1), keepdims=0)


CONFIDENCE_GRAPHS: dict[str, Callable[[Builder, ir.Value], ir.Value]] = {
    "margin": margin,
    "top": _top,
    "posterior": _posterior,
    "entropy": _negative_entropy,
}


def with_familiarity(
    graph: Builder, measure: Familiarity, features: ir.Value, scores: ir.Value, confidence: ir.Value
) -> ir.Value:
    cosines = graph.op("MatMul", unit_length(graph, features), graph.constant(measure.centres.T))
    familiarity = graph.op(
        "Add",
        graph.op("Mul", _top(graph, scores), graph.constant(measure.score_weight)),
        graph.op("Mul", _top(graph, cosines), graph.constant(measure.likeness_weight)),
    )
    if measure.gate is None:
        return familiarity
    is_familiar = graph.op("Greater", familiarity, graph.constant(measure.gate))
    return graph.op("Where", is_familiar, confidence, graph.constant(UNFAMILIAR))
