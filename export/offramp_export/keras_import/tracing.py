"""Trace a network and translate it operator by operator, with every layer as an output."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from offramp.errors import BackboneError
from offramp_export.keras_import.editing import constant, insert, redirect
from offramp_export.keras_import.loading import Network, Size

OPSET = 18
IR_VERSION = 8


def trace(network: Network, size: Size | None) -> tuple[ir.Model, list[str]]:
    """The channels-last graph and its layers' names. With no size, height and width are free.

    The graph's outputs are the named layers' in order, and then the network's own.
    """
    recorded: dict[str, Any] = {}

    def run(images: Any) -> list[Any]:
        with _recording(network.layers, recorded):
            result = network.run(images)
        return [*recorded.values(), result]

    shape = (None, *(size or (None, None)), network.channels)
    function = tf.function(run, autograph=False).get_concrete_function(
        tf.TensorSpec(shape, tf.float32, name="images")
    )
    model = _translate(function)
    _rewrite_erfc(model.graph)
    _refuse_foreign_operators(model.graph, list(recorded))
    return model, list(recorded)


@contextmanager
def _recording(layers: list[Any], recorded: dict[str, Any]) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()

    def call_and_record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if tf.is_symbolic_tensor(output) and output.graph is graph:
            # Nested models may use a name twice.
            recorded[layer.path if layer.name in recorded else layer.name] = output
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
    with tf.Graph().as_default() as tf_graph:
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


def _rewrite_erfc(graph: ir.Graph) -> None:
    """GELU uses Erfc, which ONNX lacks."""
    for node in graph:
        if node.op_type == "Erfc":
            one = constant(graph, np.array(1, np.float32))
            redirect(node, insert(node, "Sub", [one, insert(node, "Erf", node.inputs)]))


def _refuse_foreign_operators(graph: ir.Graph, layers: list[str]) -> None:
    names = dict(zip(graph.outputs, layers, strict=False))
    for node in graph:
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
