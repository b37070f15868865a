"""A fitted head as ONNX nodes: converted by skl2onnx, and then lowered to faster operators.

skl2onnx's classifier operators have only CPU kernels, and slow ones, and each has its own idea of
a score. So their parameters are taken out, and put into operators that give one score a class.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from offramp_calibrate.classifiers import logit_scale
from offramp_calibrate.evidence import Floats
from offramp_calibrate.heads import ABSENT_SCORE, Head
from offramp_export.graph.building import ML_DOMAIN, OPSET, Builder
from offramp_export.graph.walking import array
from offramp_export.lanes.linear import affine, scaled

with warnings.catch_warnings(action="ignore", category=UserWarning):  # scikit-learn's, to skl2onnx
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType

HeadGraph = Callable[[Builder, ir.Value], ir.Value]
"""Adds the nodes that turn a tensor of features into one of class scores."""


def head_graph(head: Head | None) -> HeadGraph:
    if head is None:  # the features are a classifier's own scores
        return lambda graph, features: features
    classify, present = _LOWERINGS[head.kind](head.classifier), head.present

    def add(graph: Builder, features: ir.Value) -> ir.Value:
        scores = classify(graph, scaled(graph, features, head.scaling))
        if len(present) == head.class_count:
            return scores
        columns = np.full(head.class_count, len(present))
        columns[present] = range(len(present))
        padded = graph.op("Pad", scores, graph.integers(0, 0, 0, 1), graph.constant(ABSENT_SCORE))
        return graph.op("Gather", padded, graph.integers(*columns), axis=1)

    return add


def _linear(classifier: Any, factor: float = 1, op_type: str = "LinearClassifier") -> HeadGraph:
    """For two classes the node holds a row for each, the first being the second's negative."""
    values = _attributes(_converted(classifier), op_type)
    intercepts = factor * values["intercepts"]
    weights = factor * values["coefficients"].reshape(len(intercepts), -1)
    return lambda graph, features: affine(graph, features, weights, intercepts)


def _logistic(classifier: Any) -> HeadGraph:
    return _linear(classifier, logit_scale(len(classifier.classes_)))


def _rbf_svm(classifier: Any) -> HeadGraph:
    """Every pair of classes holds a contest, and scikit-learn scores a class by those it wins."""
    pairwise = copy.copy(classifier).set_params(decision_function_shape="ovo")
    values = _attributes(_converted(pairwise), "SVMClassifier")
    sizes, gamma = values["vectors_per_class"], values["kernel_params"][0]
    count, vectors = len(sizes), values["support_vectors"].reshape(sizes.sum(), -1)
    # A class's support vectors are padded to one length. Each has a weight against every other.
    members = np.zeros((count, 1, sizes.max()), np.int64)
    weights = np.zeros((count, sizes.max(), count))
    coefficients = values["coefficients"].reshape(count - 1, -1).T
    for index, rows in enumerate(np.split(np.arange(sizes.sum()), sizes.cumsum()[:-1])):
        members[index, 0, : len(rows)] = rows
        weights[index, : len(rows)] = np.insert(coefficients[rows], index, 0, axis=1)
    offsets, upper = np.zeros((count, count)), np.triu(np.ones((count, count)), 1)
    offsets[upper > 0] = values["rho"]

    def add(graph: Builder, features: ir.Value) -> ir.Value:
        own = graph.op("ReduceSumSquare", features, graph.integers(1))
        distances = graph.op("Sub", own, _nearness(graph, features, vectors))
        kernel = graph.op("Exp", graph.op("Mul", distances, graph.constant(-gamma)))
        by_class = graph.op("Gather", kernel, graph.constant(members, np.int64), axis=1)
        halves = graph.op("MatMul", by_class, graph.constant(weights))
        halves = graph.op(
            "Add", graph.op("Squeeze", halves, graph.integers(2)), graph.constant(offsets)
        )
        sums = graph.op("Add", halves, graph.op("Transpose", halves, perm=[0, 2, 1]))
        leads = graph.op("Mul", sums, graph.constant(upper - upper.T))  # of a row over a column
        total = graph.op("ReduceSum", leads, graph.integers(2), keepdims=0)
        if count == 2:
            return total
        wins = graph.cast(graph.op("Greater", leads, graph.constant(0)), np.float32)
        tie_break = graph.op("Mul", graph.op("Softsign", total), graph.constant(1 / 3))
        return graph.op(
            "Add", graph.op("ReduceSum", wins, graph.integers(2), keepdims=0), tie_break
        )

    return add


def _nearest_neighbours(classifier: Any) -> HeadGraph:
    converted = _converted(classifier, optim="cdist", zipmap=False)
    points = np.asarray(array(_node(converted, "CDist").inputs[1]))
    labels = np.ravel(np.asarray(array(_node(converted, "ArrayFeatureExtractor").inputs[0])))
    count = classifier.n_neighbors

    def add(graph: Builder, features: ir.Value) -> ir.Value:
        _, nearest = graph.ops(2, "TopK", _nearness(graph, features, points), graph.integers(count))
        voters = graph.op("Gather", graph.constant(labels[:, np.newaxis], np.int64), nearest)
        votes = graph.op("Equal", voters, graph.integers(*range(len(classifier.classes_))))
        return graph.op("ReduceMean", graph.cast(votes, np.float32), graph.integers(1), keepdims=0)

    return add


def _forest(classifier: Any) -> HeadGraph:
    """As a regressor of vote shares, since runtimes differ on what a two-class classifier gives.

    Trees have no standard operator, so on a GPU this node runs on the host.
    """
    is_binary = len(classifier.classes_) == 2  # then only the second class has weights
    trees: dict[str, Any] = defaultdict(list)
    # One tree at a time: skl2onnx lists every class at every leaf, and nearly all are zero.
    for number, tree in enumerate(classifier.estimators_):
        values = _attributes(_converted(tree, zipmap=False), "TreeEnsembleClassifier")
        values["nodes_treeids"][:] = values["class_treeids"][:] = number
        values["class_weights"] /= len(classifier.estimators_)
        kept = is_binary | (values["class_weights"] != 0)
        for name, each in values.items():
            if name.startswith("nodes_"):
                trees[name] += each.tolist()
            elif name.startswith("class_"):
                trees[name.replace("class", "target")] += each[kept].tolist()
    trees["n_targets"] = 1 if is_binary else len(classifier.classes_)

    def add(graph: Builder, features: ir.Value) -> ir.Value:
        shares = graph.op("TreeEnsembleRegressor", features, domain=ML_DOMAIN, **trees)
        if is_binary:
            return graph.op("Concat", graph.op("Sub", graph.constant(1), shares), shares, axis=1)
        return shares

    return add


def _nearness(graph: Builder, features: ir.Value, points: Floats) -> ir.Value:
    """|x|² − |x − p|² for every point p, as one matrix product."""
    return affine(graph, features, 2 * points, -np.square(points).sum(axis=1))


def _converted(classifier: Any, **options: object) -> ir.Graph:
    features = [("features", FloatTensorType([None, classifier.n_features_in_]))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # scikit-learn's, to skl2onnx's authors
        converted = convert_sklearn(
            classifier, initial_types=features, target_opset=OPSET, options=options or None
        )
    del converted.graph.output[:]  # onnx-ir cannot read the type of a ZipMap's
    return ir.serde.deserialize_graph(converted.graph)


def _node(graph: ir.Graph, op_type: str) -> ir.Node:
    return next(node for node in graph if node.op_type == op_type)


def _attributes(graph: ir.Graph, op_type: str) -> dict[str, Any]:
    return {name: np.array(each.value) for name, each in _node(graph, op_type).attributes.items()}


_LOWERINGS: dict[str, Callable[[Any], HeadGraph]] = {
    "ls-svm": _linear,
    "linear-svm": _linear,
    "logistic": _logistic,
    "regression": partial(_linear, op_type="LinearRegressor"),
    "rbf-svm": _rbf_svm,
    "random-forest": _forest,
    "knn": _nearest_neighbours,
}
