"""A graph's convolutions, with weights that can be changed and inputs that can be watched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from offramp.devices import choose_device
from offramp.sessions import open_session
from offramp_export.graphs import untyped, with_outputs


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


def watch(
    model: onnx.ModelProto, tensors: Sequence[str], inputs: Sequence[NDArray[Any]]
) -> Iterator[dict[str, NDArray[np.float32]]]:
    """For each input, the values of some tensors."""
    names = list(dict.fromkeys(tensors))
    graph = with_outputs(model, [untyped(name) for name in names])
    session = open_session(graph.SerializeToString(), choose_device("cpu"))
    for batch in inputs:
        yield dict(zip(names, session.run(None, {graph.graph.input[0].name: batch}), strict=True))
