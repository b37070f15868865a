"""Even out the ranges of a tensor's channels, which INT8 makes share one step size.

A channel can be scaled up in the convolution that writes it and down in those that read it
without changing the network, if only ReLUs and pools lie between them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp_export.graph.walking import inputs_of, name_of
from offramp_export.precision.convolutions import (
    Convolution,
    read_convolutions,
    watch,
    with_convolutions,
)

_SCALE_PASSES_THROUGH = {"AveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu"}
_WIDEST_RATIO = 32  # a channel that was quiet on a few images may not be on all


def equalise(model: ir.Model, inputs: Sequence[NDArray[Any]]) -> ir.Model:
    convolutions = read_convolutions(model)
    writers = _sole_writers(model.graph, convolutions)
    readers = [conv for conv in convolutions if conv.source in writers]
    if not readers:
        return model
    peaks: dict[str, NDArray[np.float32]] = {}
    for values in watch(model, [conv.source for conv in readers], inputs):
        for name, value in values.items():
            peak = np.abs(value).max(axis=(0, 2, 3))
            peaks[writers[name]] = np.maximum(peaks.get(writers[name], 0), peak)

    # The root splits the spread evenly between the activation and its readers' weights.
    ratios = {name: np.where(p > 0, p.max() / p.clip(1e-30), 1) for name, p in peaks.items()}
    gains = {name: np.sqrt(ratio.clip(max=_WIDEST_RATIO)) for name, ratio in ratios.items()}
    for conv in convolutions:
        if conv.target in gains:
            conv.weight *= gains[conv.target].reshape(len(conv.weight), -1, 1, 1, 1)
            conv.bias *= gains[conv.target].reshape(conv.bias.shape)
    for conv in readers:
        conv.weight /= gains[writers[conv.source]].reshape(len(conv.weight), 1, -1, 1, 1)
    return with_convolutions(model, convolutions)


def _sole_writers(graph: ir.Graph, convolutions: Sequence[Convolution]) -> dict[str, str]:
    """Tensors that may be scaled, each with the output of the convolution that it comes from."""
    writers = {conv.target: conv.target for conv in convolutions}
    pinned = list(graph.outputs)
    for node in graph:
        if node.op_type in _SCALE_PASSES_THROUGH and name_of(node.inputs[0]) in writers:
            writers[name_of(node.outputs[0])] = writers[name_of(node.inputs[0])]
        elif node.outputs[0].name not in writers:
            pinned += inputs_of(node)
    fixed = {writers.get(name_of(value)) for value in pinned}
    return {name: writer for name, writer in writers.items() if writer not in fixed}
