"""Even out the ranges of a tensor's channels, which INT8 makes share one step size.

A channel can be scaled up in the convolutions that write it and down in those that read it
without changing the network, if only ReLUs, pools and residual sums lie between them.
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

_SCALE_PASSES_THROUGH = {"Add", "AveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu"}
_WIDEST_RATIO = 32  # a channel that was quiet on a few images may not be on all


def equalise(model: ir.Model, inputs: Sequence[NDArray[Any]]) -> ir.Model:
    convolutions = read_convolutions(model)
    families = _scalable_families(model.graph, convolutions)
    readers = [conv for conv in convolutions if conv.source in families]
    if not readers:
        return model
    peaks: dict[str, NDArray[np.float32]] = {}
    for values in watch(model, [conv.source for conv in readers], inputs):
        for name, value in values.items():
            peak = np.abs(value).max(axis=(0, 2, 3))
            peaks[families[name]] = np.maximum(peaks.get(families[name], 0), peak)

    # The root splits the spread evenly between the activation and its readers' weights.
    ratios = {name: np.where(p > 0, p.max() / p.clip(1e-30), 1) for name, p in peaks.items()}
    gains = {name: np.sqrt(ratio.clip(max=_WIDEST_RATIO)) for name, ratio in ratios.items()}
    for conv in convolutions:
        if (gain := gains.get(families.get(conv.target, ""))) is not None:
            conv.weight *= gain.reshape(len(conv.weight), -1, 1, 1, 1)
            conv.bias *= gain.reshape(conv.bias.shape)
    for conv in readers:
        conv.weight /= gains[families[conv.source]].reshape(len(conv.weight), 1, -1, 1, 1)
    return with_convolutions(model, convolutions)


def _scalable_families(graph: ir.Graph, convolutions: Sequence[Convolution]) -> dict[str, str]:
    """Tensors that may be scaled, each with a name that it shares with all that must follow it."""
    families = {conv.target: conv.target for conv in convolutions}
    channels = {conv.target: conv.bias.size for conv in convolutions}
    pinned = list(graph.outputs)
    for node in graph:
        joined = [families.get(name_of(value), "") for value in inputs_of(node)]
        agree = all(joined) and len({channels.get(family) for family in joined}) == 1
        if node.op_type in _SCALE_PASSES_THROUGH and agree:
            families |= {x: joined[0] for x, family in families.items() if family in joined[1:]}
            families[name_of(node.outputs[0])] = joined[0]
        elif node.outputs[0].name not in channels:
            pinned += inputs_of(node)
    fixed = {families.get(name_of(value)) for value in pinned}
    return {name: family for name, family in families.items() if family not in fixed}
