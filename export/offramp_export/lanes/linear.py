"""The parts of a linear head as ONNX nodes, for real heads and for those that are only timed."""

import onnx_ir as ir

from offramp_calibrate.evidence import Floats
from offramp_calibrate.scaling import Scaling
from offramp_export.graph.building import Builder


def scaled(graph: Builder, features: ir.Value, scaling: Scaling) -> ir.Value:
    if scaling.squares:
        features = graph.op("Mul", features, graph.op("Abs", features))
    centred = graph.op("Sub", features, graph.constant(scaling.mean))
    standard = graph.op("Mul", centred, graph.constant(scaling.factor))
    return unit_length(graph, standard) if scaling.normalises else standard


def unit_length(graph: Builder, rows: ir.Value) -> ir.Value:
    # Not ReduceL2, whose CUDA kernel takes half a millisecond for a batch of long rows.
    length = graph.op("Sqrt", graph.op("ReduceSumSquare", rows, graph.integers(1)))
    return graph.op("Div", rows, graph.op("Max", length, graph.constant(1e-6)))


def affine(graph: Builder, rows: ir.Value, weights: Floats, intercepts: Floats) -> ir.Value:
    return graph.op("Gemm", rows, graph.constant(weights), graph.constant(intercepts), transB=1)


def margin(graph: Builder, scores: ir.Value) -> ir.Value:
    """The best score less the next. A learned confidence lets no more images leave early."""
    best_two, _ = graph.ops(2, "TopK", scores, graph.integers(2))
    ranks = (graph.constant(rank, "int64") for rank in (0, 1))
    return graph.op("Sub", *(graph.op("Gather", best_two, rank, axis=1) for rank in ranks))
