"""A stage's ending: scaling, the head and its confidence, all in standard ONNX operators."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType

from offramp.executors import CONFIDENCE, EARLIER_SCORES, SCORES
from offramp_calibrate.evidence import Floats
from offramp_calibrate.heads import ABSENT_SCORE, Head, Scaling
from offramp_calibrate.planning import BLEND
from offramp_export.graphs import OPSET, Builder, tensor_type
from offramp_export.slicing import Slice

HeadGraph = Callable[[Builder, str], str]
"""Adds the nodes that turn a tensor of features into one of class scores, and names the latter."""


def head_graph(head: Head | None) -> HeadGraph:
    if head is None:  # the features are a classifier's own scores
        return lambda graph, features: features
    weights, intercepts = _linear_classifier(head)
    present = head.classifier.classes_

    def add(graph: Builder, features: str) -> str:
        scores = linear_head(graph, features, head.scaling, weights, intercepts)
        if len(present) == head.class_count:
            return scores
        columns = np.full(head.class_count, len(present))
        columns[present] = range(len(present))
        padded = graph.op("Pad", scores, graph.integers(0, 0, 0, 1), graph.constant(ABSENT_SCORE))
        return graph.op("Gather", padded, graph.integers(*columns), axis=1)

    return add


def linear_head(
    graph: Builder, features: str, scaling: Scaling, weights: Floats, intercepts: Floats
) -> str:
    centred = graph.op("Sub", features, graph.constant(scaling.mean))
    scaled = graph.op("Mul", centred, graph.constant(scaling.factor))
    length = graph.op("Max", graph.op("ReduceL2", scaled, graph.integers(1)), graph.constant(1e-6))
    unit = graph.op("Div", scaled, length)
    return graph.op("Gemm", unit, graph.constant(weights), graph.constant(intercepts), transB=1)


def finish_stage(
    graph: Slice, scores: str, class_count: int, confidence: str, hands_over: bool, blends: bool
) -> onnx.ModelProto:
    inputs = [graph.input]
    if blends:
        inputs.append(tensor_type(EARLIER_SCORES, np.float32, [graph.batch, class_count]))
        own = graph.op("Mul", scores, graph.constant(1 - BLEND))
        scores = graph.op("Add", own, graph.op("Mul", EARLIER_SCORES, graph.constant(BLEND)))
    graph.op("Identity", scores, name=SCORES)
    best_two = graph.fresh_name("TopK")
    outputs = [best_two, graph.fresh_name("TopK")]
    graph.nodes.append(helper.make_node("TopK", [scores, graph.integers(2)], outputs))
    first, second = (
        graph.op("Gather", best_two, graph.constant(i, np.int64), axis=1) for i in (0, 1)
    )
    if confidence == "margin":
        graph.op("Sub", first, second, name=CONFIDENCE)
    else:
        graph.op("Identity", first, name=CONFIDENCE)
    results = [
        tensor_type(SCORES, np.float32, [graph.batch, class_count]),
        tensor_type(CONFIDENCE, np.float32, [graph.batch]),
    ]
    return graph.model(inputs, [*results, graph.hand_over()] if hands_over else results)


def _linear_classifier(head: Head) -> tuple[Floats, Floats]:
    """Convert with skl2onnx, and take the weights out of its LinearClassifier node.

    That operator has only a CPU kernel, and a slow one. For two classes it holds a row for each,
    the first being the second's negative.
    """
    features = [("features", FloatTensorType([None, len(head.scaling.mean)]))]
    converted = convert_sklearn(head.classifier, initial_types=features, target_opset=OPSET)
    (node,) = (node for node in converted.graph.node if node.op_type == "LinearClassifier")
    values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    intercepts = np.array(values["intercepts"], np.float32)
    return np.array(values["coefficients"], np.float32).reshape(len(intercepts), -1), intercepts
