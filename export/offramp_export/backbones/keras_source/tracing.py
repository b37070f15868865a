"""Trace a network and translate it operator by operator, with every layer as an output."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain, count
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx
from tf2onnx.rewriter import conv_dilations_rewriter

from offramp.errors import BackboneError
from offramp_export.backbones.keras_source.loading import Network
from offramp_export.graph.building import IR_VERSION, OPSET
from offramp_export.graph.editing import constant, insert, redirect
from offramp_export.graph.image_input import Size

_TENSORFLOWS_SCOPES = {"batchnorm", "moments", "Tensordot"}  # inside a layer's own


def trace(network: Network, size: Size | None) -> tuple[ir.Model, list[str]]:
    """The channels-last graph and its layers' names. With no size, height and width are free.

    The graph's outputs are the named layers' in order, and then the network's own.
    """
    recorded: dict[str, Any] = {}

    def run(images: Any) -> list[Any]:
        with recording(network.layers, recorded):
            result = network.run(images)
        return [*recorded.values(), result]

    shape = (None, *(size or (None, None)), network.channels)
    function = tf.function(run, autograph=False).get_concrete_function(
        tf.TensorSpec(shape, tf.float32, name="images")
    )
    model = _translate(function)
    layers = list(recorded) or _output_scopes(model.graph)
    _rewrite_erfc(model.graph)
    _refuse_foreign_operators(model.graph, layers)
    return model, layers


@contextmanager
def recording(layers: list[Any], recorded: dict[str, Any]) -> Iterator[None]:
    """While a function is traced, note each layer's output under its name."""
    graph = tf.compat.v1.get_default_graph()

    def call_and_record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if tf.is_symbolic_tensor(output) and output.graph is graph:
            # A name recurs if a layer is shared, or if nested models both use it.
            names = chain([layer.name], (f"{layer.name}#{number}" for number in count(2)))
            recorded[next(name for name in names if name not in recorded)] = output
        return output

    calls = [(layer, layer.call) for layer in layers]
    for layer, call in calls:
        layer.call = partial(call_and_record, layer, call)
    try:
        yield
    finally:
        for layer, call in calls:
            layer.call = call


def _translate(function: Any) -> ir.Model:
    """`tf2onnx.convert.from_function`, less the optimisers that move and rename tensors."""
    inputs = [function.inputs[0].name]
    outputs = [tensor.name for tensor in function.outputs]
    frozen = _inline_xla_calls(tf_loader.from_function(function, inputs, outputs), inputs, outputs)
    with tf.Graph().as_default() as tf_graph, _same_padding_with_dilation():
        tf.import_graph_def(frozen, name="")
        graph = tfonnx.process_tf_graph(
            tf_graph, continue_on_error=True, opset=OPSET, input_names=inputs, output_names=outputs
        )
    folding = {"fold_constants": optimizer.ConstFoldOptimizer}
    graph = optimizer.optimize_graph(graph, catch_errors=False, optimizers=folding)
    model = ir.serde.deserialize_model(graph.make_model("backbone", graph_name="backbone"))
    model.ir_version = IR_VERSION
    return model


def _inline_xla_calls(frozen: Any, inputs: list[str], outputs: list[str]) -> Any:
    """Keras wraps grouped convolutions in XLA functions, which TensorFlow does not inline."""
    if not frozen.library.function:
        return frozen
    for item in [*frozen.node, *frozen.library.function]:
        for key in {"_XlaMustCompile", "_noinline"}.intersection(item.attr):
            del item.attr[key]
    with tf.Graph().as_default():
        return tf_loader.tf_optimize(inputs, outputs, frozen)


def _same_padding_with_dilation() -> AbstractContextManager[Any]:
    """Let tf2onnx turn SpaceToBatch, Conv, BatchToSpace back into one dilated convolution.

    At a free size it declines to, only because ONNX Runtime needs that padding spelt out.
    """
    recognise = conv_dilations_rewriter.determine_pad_mode
    return patch.object(
        conv_dilations_rewriter, "determine_pad_mode", lambda pads: recognise(pads) or "SAME"
    )


def _output_scopes(graph: ir.Graph) -> list[str]:
    """A SavedModel's layers live on as name scopes. Make each one's last tensor an output."""
    scopes = {
        node.outputs[0]: [
            scope for scope in (node.name or "").split("/")[:-1] if "PartitionedCall" not in scope
        ][1:]  # the outermost is the model's
        for node in graph
    }
    # Before 3.16, Keras 3 appended a counter to every layer's scope. TensorFlow's own have none.
    counted = re.compile(r"(.+)_\d+")
    if all(counted.fullmatch(path[0]) for path in scopes.values() if path):
        scopes = {
            value: [match[1] for match in map(counted.fullmatch, path) if match]
            for value, path in scopes.items()
        }
    ends: dict[str, ir.Value] = {}
    for value, path in scopes.items():
        inner = (scope for scope in reversed(path[1:]) if scope not in _TENSORFLOWS_SCOPES)
        for scope in (*inner, *path[:1]):
            ends.pop(scope, None)  # keeps them in the order in which they end
            ends[scope] = value
    for position, value in enumerate(ends.values()):
        graph.outputs.insert(position, value)
    return list(ends)


def _rewrite_erfc(graph: ir.Graph) -> None:
    """GELU uses Erfc, which ONNX lacks."""
    for node in graph:
        if node.op_type == "Erfc":
            one = constant(graph, np.array(1, np.float32))
            redirect(node, insert(node, "Sub", [one, insert(node, "Erf", node.inputs)]))


def _refuse_foreign_operators(graph: ir.Graph, layers: list[str]) -> None:
    names = dict(zip(graph.outputs, layers, strict=False))
    for node in graph:
        if "Random" in node.op_type or node.op_type.startswith(("Stateless", "ImageProjective")):
            raise BackboneError(
                f"The layer {_layer_of(node, names)!r} was saved with its random augmentation on. "
                "Give the model's .keras file, in which that is off, or leave the layer out."
            )
        if not onnx.defs.has(node.op_type, node.domain):
            raise BackboneError(
                f"The operator {node.op_type} in layer {_layer_of(node, names)!r} has no ONNX "
                "equivalent. Replace that layer, or save the model without it."
            )


def _layer_of(node: ir.Node, names: dict[ir.Value, str]) -> str | None:
    """The first layer whose output depends on the node, or else the node's own name."""
    reached = set(node.outputs)
    pending = [node]
    while pending:
        for later in pending.pop().successors():
            if reached.isdisjoint(later.outputs):
                reached.update(later.outputs)
                pending.append(later)
    return next((name for value, name in names.items() if value in reached), node.name)
