"""Free a vision transformer from the one size that its position embeddings were fixed at."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp.errors import BackboneError
from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import ImageInput, Size
from offramp_export.graph.probes import Probe
from offramp_export.graph.walking import array, name_of, nodes_behind

_MOST_EXTRA_TOKENS = 16  # a class token, and any registers


class Resizable(NamedTuple):
    model: ir.Model
    patch: int  # its sides must be multiples of this


def with_any_token_count(model: ir.Model, image: ImageInput, size: Size) -> Resizable | None:
    """A form that resamples its position embeddings to the input, if this is such a network.

    The resampling depends on shapes alone, so ONNX Runtime does it once, when a stage is opened.
    """
    graph = Builder(model)
    nodes = list(graph.graph)
    embedding = next((node for node in nodes if node.op_type == "Conv"), None)
    strides = embedding.attributes.get_ints("strides", (1, 1)) if embedding else ()
    if not embedding or len(strides) != 2 or strides[0] != strides[1]:
        return None
    grid = size[0] // strides[0], size[1] // strides[1]
    additions = [(x, i) for x in nodes for i in (0, 1) if _holds_positions(x, i, math.prod(grid))]
    if not additions:
        return None

    sides = graph.op("Shape", embedding.outputs[0], start=2)
    growth = graph.op("Sub", graph.op("ReduceProd", sides), graph.integers(math.prod(grid)))
    counts = {math.prod(grid)}
    for node, index in additions:
        positions = np.asarray(array(node.inputs[index]))
        counts.add(positions.shape[1])
        node.replace_input_with(index, _resampled(graph, positions, grid, sides))
    later = set(nodes) - nodes_behind(embedding.outputs)
    for node in (x for x in nodes if x in later and x.op_type in ("Concat", "Reshape")):
        for index, value in enumerate(node.inputs):
            if (is_count := _token_counts(value, counts)) is not None:
                change = graph.op("Mul", growth, graph.constant(is_count, np.int64))
                node.replace_input_with(index, graph.op("Add", value, change))

    output = name_of(model.graph.outputs[0])
    freed = graph.model(graph.source_inputs, [graph[output]])
    try:  # it is a guess, since a width may happen to equal the number of tokens
        Probe(freed, image, [output]).run(1, (size[0] - strides[0], size[1] - strides[1]))
    except BackboneError:
        return None
    return Resizable(freed, strides[0])


def _holds_positions(node: ir.Node, index: int, patches: int) -> bool:
    table = array(node.inputs[index]) if node.op_type == "Add" else None
    if table is None or table.ndim != 3 or len(table) != 1:
        return False
    return bool(1 < patches <= table.shape[1] <= patches + _MOST_EXTRA_TOKENS)


def _resampled(graph: Builder, positions: np.ndarray, grid: Size, sides: ir.Value) -> ir.Value:
    """Bicubic, as in PyTorch. The extra tokens come first, and keep theirs."""
    extra, width = positions.shape[1] - math.prod(grid), positions.shape[2]
    table = graph.constant(positions[0, extra:].T.reshape(1, width, *grid))
    sizes = graph.op("Concat", graph.integers(1, width), sides, axis=0)
    resized = graph.op("Resize", table, None, None, sizes, mode="cubic")
    rows = graph.op("Reshape", resized, graph.integers(1, width, -1))
    tokens = graph.op("Transpose", rows, perm=[0, 2, 1])
    if not extra:
        return tokens
    return graph.op("Concat", graph.constant(positions[:, :extra]), tokens, axis=1)


def _token_counts(value: ir.Value | None, counts: set[int]) -> np.ndarray | None:
    """Which entries of a constant shape are a number of tokens, if any are."""
    shape = array(value)
    if shape is None or shape.dtype != np.int64 or shape.ndim != 1:
        return None
    is_count = np.isin(shape, list(counts))
    return is_count if is_count.any() else None
