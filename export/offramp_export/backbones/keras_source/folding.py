"""Fold padding, biases and batch normalisation into the convolutions beside them.

A tensor keeps its name only while it holds the same numbers, so names can be trusted afterwards.
"""

import numpy as np
import onnx_ir as ir

from offramp_export.graph.editing import constant, rewrite
from offramp_export.graph.walking import array, producer


def fold(graph: ir.Graph) -> None:
    """Rewrite a channels-first graph, free of unused nodes, in place."""
    for node in list(graph):
        if node.op_type in ("Conv", "MaxPool", "AveragePool"):
            _spell_out_same_padding(node)
            _absorb_padding(node)
        elif node.op_type in ("Add", "Mul"):
            _fold_into_convolution(graph, node)


def _spell_out_same_padding(node: ir.Node) -> None:
    """At stride 1 it suits every size, and ONNX Runtime refuses `auto_pad` with dilation."""
    attributes = node.attributes
    strides = attributes.get_ints("strides", (1,))
    if attributes.get_string("auto_pad") == "SAME_UPPER" and max(strides) == 1:
        kernel = np.array(attributes.get_ints("kernel_shape"))
        total = (kernel - 1) * attributes.get_ints("dilations", (1,))
        del attributes["auto_pad"]
        attributes.add(ir.AttrInt64s("pads", np.r_[total // 2, total - total // 2].tolist()))


def _absorb_padding(node: ir.Node) -> None:
    pad = producer(node.inputs[0], "Pad")
    if not pad or (widths := array(pad.inputs[1])) is None or len(widths) != 8:
        return
    widths = widths.reshape(2, 4)
    zeros = pad.attributes.get_string("mode", "constant") == "constant" and not any(pad.inputs[2:])
    explicit = node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    if not (zeros and explicit) or widths[:, :2].any():
        return
    pads = widths[:, 2:].ravel() + node.attributes.get_ints("pads", (0,))
    # Max pooling ignores its own padding, which equals padding with zeros only after a ReLU.
    if node.op_type == "Conv" or (
        node.op_type == "MaxPool"
        and producer(pad.inputs[0], "Relu")
        and pads.max() < min(node.attributes.get_ints("kernel_shape", (0,)))
    ):
        node.attributes.add(ir.AttrInt64s("pads", pads.tolist()))
        node.replace_input_with(0, pad.inputs[0])


def _fold_into_convolution(graph: ir.Graph, node: ir.Node) -> None:
    source, operand = sorted(node.inputs, key=lambda value: array(value) is not None)
    conv, numbers = producer(source, "Conv"), array(operand)
    if not conv or numbers is None or (kernel := array(conv.inputs[1])) is None:
        return
    output, filters = conv.outputs[0], len(kernel)
    bias = array(conv.inputs[2]) if len(conv.inputs) > 2 else np.zeros(filters, kernel.dtype)
    per_filter = numbers.size == 1 or numbers.shape == (1, filters, 1, 1)
    if bias is None or not per_filter or len(output.uses()) > 1 or output.is_graph_output():
        return
    numbers = numbers.ravel()
    conv.resize_inputs(3)
    if node.op_type == "Mul":
        conv.replace_input_with(1, constant(graph, (kernel.T * numbers).T))
        conv.replace_input_with(2, constant(graph, bias * numbers))
    else:
        conv.replace_input_with(2, constant(graph, bias + numbers))
    rewrite(node, output)
