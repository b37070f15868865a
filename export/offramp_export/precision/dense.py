"""INT8 for transformers: only the dense layers' products are in integers.

The tokens that run from block to block have a few channels far larger than the rest, and 8 bits
would wipe the others out. So they stay in FP32, as do attention, norms and activations. Every range
is fixed here, so an image's answer never depends on the rest of its batch.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp_export.graph.building import with_outputs
from offramp_export.graph.editing import constant, insert, prune, rewrite
from offramp_export.graph.walking import array, name_of, producer
from offramp_export.precision.convolutions import watch
from offramp_export.precision.rounding import Floats, round_filters, step_of

_TOKENS = 4096  # sampled at each layer's input
_VALUES_IN_MEMORY = 2**27
_CLIPPINGS = np.geomspace(1, 0.25, 7)  # shares of the range that are tried
_EVENING = 0.7  # how much of the channels' spread moves from the activation into the weights


@dataclass
class _Dense:
    node: ir.Node  # the product
    end: ir.Node  # the last of the nodes that add a bias to it or scale it
    weights: Floats  # inputs × outputs
    bias: Floats


def is_mostly_dense(model: ir.Model) -> bool:
    convolutions = (array(node.inputs[1]) for node in model.graph if node.op_type == "Conv")
    in_convolutions = sum(each.size for each in convolutions if each is not None)
    return sum(layer.weights.size for layer in _dense_layers(model.graph)) > in_convolutions


def quantise_dense_layers(model: ir.Model, inputs: Sequence[NDArray[Any]]) -> ir.Model:
    result = with_outputs(model)
    readers: dict[str, list[_Dense]] = {}
    for layer in _dense_layers(result.graph):
        readers.setdefault(name_of(layer.node.inputs[0]), []).append(layer)
    widths = np.cumsum([len(layers[0].weights) for layers in readers.values()])
    rounds = widths * _TOKENS // _VALUES_IN_MEMORY
    for number in np.unique(rounds):
        names = [name for name, own in zip(readers, rounds, strict=True) if own == number]
        for name, tokens in _sample_tokens(model, names, inputs).items():
            _quantise(result.graph, readers[name], tokens)
    prune(result.graph)
    return result


def _dense_layers(graph: ir.Graph) -> Iterator[_Dense]:
    for node in graph:
        weights = array(node.inputs[1]) if node.op_type in ("Gemm", "MatMul") else None
        if weights is None or weights.ndim != 2:
            continue
        settings = {name: each.value for name, each in node.attributes.items()}
        weights = weights.T if settings.get("transB") else weights
        bias = array(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(1, np.float32)
        if not settings.get("transA") and bias is not None and bias.size in (1, weights.shape[1]):
            bias = settings.get("beta", 1) * bias.ravel()
            yield _with_what_follows(_Dense(node, node, settings.get("alpha", 1) * weights, bias))


def _with_what_follows(layer: _Dense) -> _Dense:
    """A bias and a layer scale then cost no pass of their own."""
    while len(uses := list(layer.end.outputs[0].uses())) == 1:
        node, index = uses[0]
        numbers = array(node.inputs[1 - index]) if node.op_type in ("Add", "Mul") else None
        is_by_channel = numbers is not None and numbers.shape in ((), layer.weights.shape[1:])
        if numbers is None or not is_by_channel or layer.end.outputs[0].is_graph_output():
            break
        if node.op_type == "Add":
            layer.bias = layer.bias + numbers
        else:
            layer.weights, layer.bias = layer.weights * numbers, layer.bias * numbers
        layer.end = node
    return layer


def _sample_tokens(
    model: ir.Model, names: Sequence[str], inputs: Sequence[NDArray[Any]]
) -> dict[str, Floats]:
    """Of each image, random ones, the first, which is a class token, and the most extreme."""
    random, each = np.random.default_rng(0), math.ceil(_TOKENS / len(inputs))
    samples: dict[str, list[Floats]] = {name: [] for name in names}
    for values in watch(model, names, inputs):
        for name, value in values.items():
            tokens = value.reshape(-1, value.shape[-1])
            special = np.array([0, tokens.max(axis=1).argmax(), tokens.min(axis=1).argmin()])
            samples[name].append(
                tokens[np.union1d(random.permutation(len(tokens))[:each], special)]
            )
    return {name: np.vstack(samples.pop(name)) for name in names}


def _quantise(graph: ir.Graph, layers: Sequence[_Dense], tokens: Floats) -> None:
    """The layers read one tensor, of which `tokens` is a sample."""
    source, first = layers[0].node.inputs[0], layers[0].node
    assert source is not None
    if len(source.uses()) == len(layers):
        tokens = _evened_out(graph, source, layers, tokens)
    step, zero = _activation_levels(tokens)
    levels = constant(graph, step, np.float32), constant(graph, zero, np.uint8)
    integers = insert(first, "QuantizeLinear", [source, *levels])
    for layer in layers:
        (filters,), (shift,) = round_filters(layer.weights.T[np.newaxis], tokens.T[np.newaxis])
        steps = step_of(filters)
        stored = (
            constant(graph, np.round(filters / steps).T, np.int8),
            constant(graph, steps.ravel(), np.float32),
            constant(graph, np.zeros(len(steps)), np.int8),
        )
        factors = (
            insert(layer.end, "DequantizeLinear", [integers, *levels]),
            insert(layer.end, "DequantizeLinear", stored, axis=1),
        )
        # At a fixed batch size ONNX Runtime joins the product and its bias, and then only finds
        # its integer kernel if the bias is in integers too.
        units = (step * steps.ravel()).astype(np.float32)
        counts = np.round((layer.bias + shift) / units)
        bias = constant(graph, layer.bias + shift, np.float32)
        if np.abs(counts).max() < 2**30:
            stored_bias = constant(graph, counts, np.int32), constant(graph, units)
            bias = insert(layer.end, "DequantizeLinear", stored_bias, axis=0)
        rewrite(layer.end, insert(layer.end, "Add", [insert(layer.end, "MatMul", factors), bias]))


def _evened_out(
    graph: ir.Graph, source: ir.Value, layers: Sequence[_Dense], tokens: Floats
) -> Floats:
    """Let a layer norm centre its channels and even out their ranges, and its readers undo that."""
    norm = producer(source, "LayerNormalization")
    gain, bias = map(array, [*norm.inputs, None][1:3]) if norm else (None, None)
    if not norm or gain is None or bias is None or gain.ndim != 1:
        return tokens
    low, high = tokens.min(axis=0), tokens.max(axis=0)
    centre, width = (high + low) / 2, high - low
    spread = (width.clip(1e-3 * width.max() or 1) / (width.max() or 1)) ** _EVENING
    norm.replace_input_with(1, constant(graph, gain / spread))
    norm.replace_input_with(2, constant(graph, (bias - centre) / spread))
    for layer in layers:
        layer.bias = (layer.bias + centre @ layer.weights).astype(np.float32)
        layer.weights = layer.weights * spread[:, np.newaxis]
    return np.asarray((tokens - centre) / spread)


def _activation_levels(tokens: Floats) -> tuple[float, int]:
    """The step and zero point with the least squared error, which may clip a few large values."""
    low, high = min(float(tokens.min()), 0), max(float(tokens.max()), 1e-12)

    def levels(share: float) -> tuple[float, int]:
        bottom, top = max(low, share * min(low, -high)), min(high, share * max(high, -low))
        return (top - bottom) / 255, round(-255 * bottom / (top - bottom))

    def error(step: float, zero: int) -> float:
        clipped = tokens - tokens.clip(-zero * step, (255 - zero) * step)
        return float(np.vdot(clipped, clipped)) + tokens.size * step**2 / 12

    return min(map(levels, _CLIPPINGS.tolist()), key=lambda each: error(*each))
