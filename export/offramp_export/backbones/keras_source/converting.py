"""From a backbone spec to a checked, channels-first ONNX graph that knows its layers' names."""

import logging
import sys
from contextlib import AbstractContextManager, redirect_stdout, suppress

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import tensorflow as tf
from onnx_ir.passes import common as passes

from offramp.errors import BackboneError
from offramp_export.backbones.imported import Imported
from offramp_export.backbones.keras_source.folding import fold
from offramp_export.backbones.keras_source.layout import channels_first, make_channels_first
from offramp_export.backbones.keras_source.loading import IMAGENET_SIZE, Network, load, summary
from offramp_export.backbones.keras_source.tracing import trace
from offramp_export.backbones.standardising import forget_shapes
from offramp_export.graph.building import OPSET
from offramp_export.graph.editing import constant, prune
from offramp_export.graph.image_input import Size
from offramp_export.graph.walking import array, serialised

TOLERANCE = 0.005  # of an image's largest output


def convert(spec: str, input_size: Size | None = None) -> Imported:
    """Convert a backbone to a graph with one channels-last input and one output.

    The batch is free, and so are height and width where the layers allow it.
    """
    with quiet(), tf.device("/cpu:0"):
        return convert_network(load(spec, input_size))


def convert_network(network: Network) -> Imported:
    with quiet(), tf.device("/cpu:0"):
        with suppress(BackboneError):  # some layers need to know their size
            if network.size:
                return _convert(network, size=None)
        return _convert(network, network.size)


def quiet() -> AbstractContextManager[object]:
    for library in ("tensorflow", "tf2onnx"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    return redirect_stdout(sys.stderr)  # Keras prints its progress bars


def _convert(network: Network, size: Size | None) -> Imported:
    try:
        model, layers = trace(network, size)
    except (ValueError, TypeError, tf.errors.OpError) as error:
        raise BackboneError(
            f"Cannot convert the backbone: {summary(error)}\nCheck that --input-size suits it."
        ) from error
    tensors = _simplify(model, layers)
    _compare(serialised(model), network, free_size=size is None)
    return Imported(model, tensors, network.size, network.normalisation)


def _simplify(model: ir.Model, layers: list[str]) -> dict[str, str | None]:
    """Rewrite a traced graph, leaving its last output only, and say where each layer now ends."""
    graph = model.graph
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    _count_last_axis_from_the_end(graph)
    make_channels_first(graph)
    tensors = {layer: _own_tensor(graph.outputs.pop(0)) for layer in layers}
    prune(graph)
    # Of several layers that end in one tensor, the first names it.
    for layer, tensor in reversed(tensors.items()):
        if tensor:
            tensor.name = f"{layer}:output"
    names = {layer: tensor.name if tensor else None for layer, tensor in tensors.items()}
    fold(graph)
    prune(graph)

    graph.opset_imports.clear()
    graph.opset_imports[""] = OPSET
    forget_shapes(graph, kept=graph.outputs)
    images = graph.inputs[0]
    images.name = "images"
    assert images.shape is not None
    images.shape = ir.Shape(
        size if isinstance(size, int) else axis
        for size, axis in zip(images.shape, ("batch", "height", "width", "channels"), strict=True)
    )
    present = {value.name for node in graph for value in node.outputs}
    return {layer: name if name in present else None for layer, name in names.items()}


def _count_last_axis_from_the_end(graph: ir.Graph) -> None:
    """So that a layer norm can be recognised later, when ranks are no longer known."""
    for node in graph:
        if node.op_type == "ReduceMean" and len(node.inputs) == 2:
            tensor, axes = node.inputs[0], array(node.inputs[1])
            if (
                tensor
                and tensor.shape
                and axes is not None
                and axes.tolist() == [len(tensor.shape) - 1]
            ):
                node.replace_input_with(1, constant(graph, [-1], np.int64))


def _own_tensor(output: ir.Value) -> ir.Value | None:
    """A layer's output, unless it is a feature map that exists only channels-last."""
    if first := channels_first(output):
        return first
    return output if output.producer() and output.shape and output.shape.rank() != 4 else None


def _compare(graph: bytes, network: Network, *, free_size: bool) -> None:
    """Raise unless the graph computes what the network does, at its own size and a smaller one."""
    height, width = native = network.size or IMAGENET_SIZE
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # Inputs may be normalised or raw pixels, so there is one image of each kind.
    ranges = np.array([1, 255], np.float32).reshape(2, 1, 1, 1)
    for size in [native, (height * 3 // 4, width * 3 // 4)] if free_size else [native]:
        images = ranges * np.random.default_rng(0).random((2, *size, network.channels), np.float32)
        try:
            expected = np.asarray(network.run(tf.constant(images))).reshape(2, -1)
        except (ValueError, tf.errors.OpError) as error:
            if size != native:
                return  # the network itself takes only one size
            raise BackboneError(
                f"The backbone does not run at {height}x{width}. Give its --input-size."
            ) from error
        try:
            session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
            actual = session.run(None, {"images": images})[0].reshape(expected.shape)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise BackboneError(f"The converted backbone does not run: {summary(error)}") from error
        if not (abs(actual - expected).max(axis=1) <= TOLERANCE * abs(expected).max(axis=1)).all():
            raise BackboneError(
                "The converted backbone's outputs differ from the original's by up to "
                f"{abs(actual - expected).max():.3g}. Export it to ONNX with another tool."
            )
