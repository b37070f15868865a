"""A graph's convolutions, with weights that can be changed and inputs that can be watched."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp.devices.choosing import choose_device
from offramp.devices.sessions import open_session
from offramp_export.graph.building import with_outputs
from offramp_export.graph.editing import constant, insert, prune, rewrite
from offramp_export.graph.walking import array, name_of, serialised, values_by_name


@dataclass
class Convolution:
    source: str
    target: str
    attributes: dict[str, Any]
    weight: NDArray[np.float32]  # groups × outputs of a group × inputs of a group × height × width
    bias: NDArray[np.float32]  # groups × outputs of a group


def read_convolutions(model: ir.Model) -> list[Convolution]:
    """Copies of the two-dimensional convolutions whose weights are constant."""
    found = []
    for node in model.graph:
        if node.op_type != "Conv" or not (operands := _constant_operands(node)):
            continue
        weight, *bias = (each.copy() for each in operands)
        if weight.ndim == 4:
            attributes = {name: each.value for name, each in node.attributes.items()}
            weight = weight.reshape(attributes.get("group", 1), -1, *weight.shape[1:])
            offsets = bias[0] if bias else np.zeros(weight.shape[:2], weight.dtype)
            ends = name_of(node.inputs[0]), name_of(node.outputs[0])
            found.append(Convolution(*ends, attributes, weight, offsets.reshape(weight.shape[:2])))
    return found


def with_convolutions(model: ir.Model, changed: Sequence[Convolution]) -> ir.Model:
    result = with_outputs(model)
    values = values_by_name(result.graph)
    for convolution in changed:
        node = values[convolution.target].producer()
        assert node is not None
        node.resize_inputs(3)
        weight = convolution.weight.reshape(-1, *convolution.weight.shape[2:])
        node.replace_input_with(1, constant(result.graph, weight))  # the old one may be shared
        node.replace_input_with(2, constant(result.graph, convolution.bias.ravel()))
    prune(result.graph)
    return result


def norms_as_convolutions(model: ir.Model, sample: NDArray[Any]) -> ir.Model:
    """Write a feature map's batch norms as depthwise convolutions, which have an integer kernel.

    DenseNet and ResNetV2 have one before each convolution, where it cannot be folded.
    """
    graph = (result := with_outputs(model)).graph
    norms = [x for x in graph if x.op_type == "BatchNormalization" and _constant_operands(x)]
    if not norms:
        return model
    (seen,) = watch(model, [name_of(node.inputs[0]) for node in norms], [sample])
    for node in [node for node in norms if seen[name_of(node.inputs[0])].ndim == 4]:
        scale, bias, mean, variance = _constant_operands(node)
        gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        weights = (constant(graph, x) for x in (gain.reshape(-1, 1, 1, 1), bias - mean * gain))
        rewrite(node, insert(node, "Conv", [node.inputs[0], *weights], group=len(gain)))
    prune(graph)
    return result


def watch(
    model: ir.Model, tensors: Sequence[str], inputs: Sequence[NDArray[Any]]
) -> Iterator[dict[str, NDArray[np.float32]]]:
    """For each input, the values of some tensors."""
    names = list(dict.fromkeys(tensors))
    session = open_session(serialised(with_outputs(model, names)), choose_device("cpu"))
    for batch in inputs:
        yield dict(zip(names, session.run(None, {model.graph.inputs[0].name: batch}), strict=True))


def _constant_operands(node: ir.Node) -> list[NDArray[Any]]:
    """The inputs after the first, or none unless they are all constant."""
    operands = [array(value) for value in node.inputs[1:] if value]
    constants = [each for each in operands if each is not None]
    return constants if len(constants) == len(operands) else []
