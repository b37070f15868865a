"""Make a channels-last graph channels-first.

tf2onnx wraps each convolution in two Transposes. Here the one after it sinks through the nodes
that follow, until it meets the next one and both vanish. tf2onnx's own optimiser does the like,
but loses track of which tensor is which layer's.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from offramp_export.graph.editing import constant, insert, redirect
from offramp_export.graph.walking import array, producer

TO_FIRST = (0, 3, 1, 2)
TO_LAST = (0, 2, 3, 1)  # also where each channels-last axis lies in a channels-first tensor

ELEMENTWISE = (
    *("Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Greater", "GreaterOrEqual"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mul"),
    *("Neg", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign"),
    *("Sqrt", "Sub", "Sum", "Tanh", "Where"),
)


def make_channels_first(graph: ir.Graph) -> None:
    """Rewrite the graph in place. Its inputs and outputs keep their meaning and layout."""
    images, start = graph.inputs[0], graph[0]
    readers = list(images.uses())
    restored = _to_last(start, insert(start, "Transpose", [images], perm=TO_FIRST))
    restored.shape = images.shape
    for reader, index in readers:
        reader.replace_input_with(index, restored)

    for node in list(graph):
        rule = RULES.get(node.op_type)
        if rule and (replacement := rule(graph, node)):
            redirect(node, replacement)


def channels_first(value: ir.Value | None) -> ir.Value | None:
    """The tensor of which this is the channels-last copy, if there is one."""
    node = producer(value, "Transpose")
    return node.inputs[0] if node and _permutation(node) == TO_LAST else None


def _permutation(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", ()))


def _to_last(before: ir.Node, value: ir.Value) -> ir.Value:
    return insert(before, "Transpose", [value], perm=TO_LAST)


def _to_first(graph: ir.Graph, before: ir.Node, value: ir.Value | None) -> ir.Value | None:
    """An operand, arranged to broadcast against channels-first tensors."""
    if value is None or value.shape is None or value.shape.rank() == 0:
        return channels_first(value) or value
    if first := channels_first(value):
        return first
    missing = tuple(range(4 - value.shape.rank()))
    if (contents := array(value)) is not None:
        return constant(graph, np.expand_dims(contents, missing).transpose(TO_FIRST))
    if missing:
        value = insert(before, "Unsqueeze", [value, constant(graph, np.array(missing))])
    return insert(before, "Transpose", [value], perm=TO_FIRST)


def _repeat(node: ir.Node, inputs: list[ir.Value | None], **changed: int) -> ir.Value:
    return insert(node, node.op_type, inputs, **{**node.attributes, **changed})


def _identity(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    return node.inputs[0]


def _transpose(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    return channels_first(node.inputs[0]) if _permutation(node) == TO_FIRST else None


def _elementwise(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    others = [value for value in node.inputs if value and not channels_first(value)]
    if not any(map(channels_first, node.inputs)) or any(
        value.shape is None or value.shape.rank() > 4 for value in others
    ):
        return None
    inputs = [_to_first(graph, node, value) for value in node.inputs]
    axis = node.attributes.get_int("axis")
    changed = {} if axis is None else {"axis": TO_LAST[axis]}
    return _to_last(node, _repeat(node, inputs, **changed))


def _pad(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    first, pads = channels_first(node.inputs[0]), array(node.inputs[1])
    if not first or pads is None or len(node.inputs) > 3:
        return None
    moved = constant(graph, pads.reshape(2, 4)[:, TO_FIRST].ravel())
    return _to_last(node, _repeat(node, [first, moved, *node.inputs[2:]]))


def _slice(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    first = channels_first(node.inputs[0])
    if not first or len(node.inputs) < 4 or (axes := array(node.inputs[3])) is None:
        return None
    moved = constant(graph, np.array(TO_LAST, axes.dtype)[axes])
    return _to_last(node, _repeat(node, [first, *node.inputs[1:3], moved, *node.inputs[4:]]))


def _reduce(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    first, axes = channels_first(node.inputs[0]), array(node.inputs[-1])
    if not first or axes is None:
        return None
    moved = np.array(TO_LAST)[axes.ravel()]
    spatial = sorted(moved) == [2, 3]
    keeps_axes = node.attributes.get_int("keepdims", 1)
    if not (spatial or keeps_axes):
        return None
    if spatial and node.op_type == "ReduceMean":
        reduced = insert(node, "GlobalAveragePool", [first])
    else:
        reduced = _repeat(node, [first, constant(graph, moved)], keepdims=1)
    return _to_last(node, reduced) if keeps_axes else insert(node, "Flatten", [reduced])


def _reshape(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    return _channel_vector_as_map(graph, node) or _dense_layer_on_map(graph, node)


def _channel_vector_as_map(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    """Squeeze-and-excitation turns a vector of channels back into a 1 × 1 map."""
    vector, shape = node.inputs[0], node.outputs[0].shape
    if not (vector and vector.shape and vector.shape.rank() == 2 and shape):
        return None
    if shape[1:] != (1, 1, vector.shape[1]):
        return None
    flatten = producer(vector, "Flatten")
    if flatten and (pool := producer(flatten.inputs[0], "GlobalAveragePool")):
        return _to_last(node, pool.outputs[0])
    return _to_last(node, insert(node, "Unsqueeze", [vector, constant(graph, np.array([2, 3]))]))


def _dense_layer_on_map(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    """ConvNeXt's dense layers are traced as Reshape, MatMul, Reshape: a 1 × 1 convolution."""
    matmul = producer(node.inputs[0], "MatMul")
    if not (matmul and (rows := producer(matmul.inputs[0], "Reshape"))):
        return None
    first, weights = channels_first(rows.inputs[0]), array(matmul.inputs[1])
    source, shape = rows.inputs[0], node.outputs[0].shape
    if not (first and source and source.shape and shape) or weights is None:
        return None
    if weights.shape != (source.shape[3], *shape[3:]):
        return None
    kernel = constant(graph, weights.T[:, :, None, None])
    return _to_last(node, insert(node, "Conv", [first, kernel], kernel_shape=(1, 1)))


def _shape(graph: ir.Graph, node: ir.Node) -> ir.Value | None:
    if not (first := channels_first(node.inputs[0])):
        return None
    order = constant(graph, np.array(TO_LAST))
    return insert(node, "Gather", [insert(node, "Shape", [first]), order])


# A rule returns an equal of the node's output, or None to leave the node as it is.
RULES: dict[str, Callable[[ir.Graph, ir.Node], ir.Value | None]] = {
    **dict.fromkeys((*ELEMENTWISE, "Concat"), _elementwise),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduce),
    "Identity": _identity,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Transpose": _transpose,
}
