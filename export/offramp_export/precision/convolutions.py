"""A graph's convolutions, with weights that can be changed and inputs that can be watched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from offramp.devices.choosing import choose_device
from offramp.devices.sessions import open_session
from offramp_export.graph.building import Builder, untyped, with_outputs


@dataclass
class Convolution:
    source: str
    target: str
    attributes: dict[str, Any]
    weight: NDArray[np.float32]  # groups × outputs of a group × inputs of a group × height × width
    bias: NDArray[np.float32]  # groups × outputs of a group


def read_convolutions(model: onnx.ModelProto) -> list[Convolution]:
    """Copies of the two-dimensional convolutions whose weights are constant."""
    constants = {weight.name: weight for weight in model.graph.initializer}
    found = []
    for node in model.graph.node:
        names = [name for name in node.input[1:] if name]
        if node.op_type != "Conv" or not constants.keys() >= set(names):
            continue
        weight, *bias = (numpy_helper.to_array(constants[name]).copy() for name in names)
        if weight.ndim == 4:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            weight = weight.reshape(attributes.get("group", 1), -1, *weight.shape[1:])
            offsets = bias[0] if bias else np.zeros(weight.shape[:2], weight.dtype)
            offsets = offsets.reshape(weight.shape[:2])
            found.append(Convolution(node.input[0], node.output[0], attributes, weight, offsets))
    return found


def with_convolutions(model: onnx.ModelProto, changed: Sequence[Convolution]) -> onnx.ModelProto:
    result = with_outputs(model, model.graph.output)
    by_target = {convolution.target: convolution for convolution in changed}
    taken = {weight.name for weight in model.graph.initializer}
    fresh_names = (name for i in count() if (name := f"offramp/weight_{i}") not in taken)
    for node in result.graph.node:
        if convolution := by_target.get(node.output[0]):
            weight = convolution.weight.reshape(-1, *convolution.weight.shape[2:])
            del node.input[1:]
            for values in (weight, convolution.bias.ravel()):
                name = next(fresh_names)  # the old tensor may be shared
                result.graph.initializer.append(numpy_helper.from_array(values, name))
                node.input.append(name)
    return with_outputs(result, result.graph.output)


def norms_as_convolutions(model: onnx.ModelProto, sample: NDArray[Any]) -> onnx.ModelProto:
    """Write a feature map's batch norms as depthwise convolutions, which have an integer kernel.

    DenseNet and ResNetV2 have one before each convolution, where it cannot be folded.
    """
    constants = {weight.name: weight for weight in model.graph.initializer}
    sources = [node.input[0] for node in model.graph.node if node.op_type == "BatchNormalization"]
    if not sources:
        return model
    (seen,), builder = watch(model, sources, [sample]), Builder(model, prefix="norm")
    for node in model.graph.node:
        is_norm = node.op_type == "BatchNormalization" and constants.keys() >= set(node.input[1:])
        if not is_norm or seen[node.input[0]].ndim != 4:
            builder.nodes.append(node)
            continue
        scale, bias, mean, variance = (numpy_helper.to_array(constants[n]) for n in node.input[1:])
        epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-5)
        gain = scale / np.sqrt(variance + epsilon)
        weights = builder.constant(gain.reshape(-1, 1, 1, 1)), builder.constant(bias - mean * gain)
        builder.op("Conv", node.input[0], *weights, name=node.output[0], group=len(gain))
    return builder.model(model.graph.input, model.graph.output)


def watch(
    model: onnx.ModelProto, tensors: Sequence[str], inputs: Sequence[NDArray[Any]]
) -> Iterator[dict[str, NDArray[np.float32]]]:
    """For each input, the values of some tensors."""
    names = list(dict.fromkeys(tensors))
    graph = with_outputs(model, [untyped(name) for name in names])
    session = open_session(graph.SerializeToString(), choose_device("cpu"))
    for batch in inputs:
        yield dict(zip(names, session.run(None, {graph.graph.input[0].name: batch}), strict=True))
