"""Find the places where a graph splits cleanly in two."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx

from offramp.errors import BackboneError
from offramp_export.backbones.onnx_source import ImageInput
from offramp_export.graph.building import SHAPE_READERS, inputs_of
from offramp_export.graph.probes import Probe, Shape

LAST = "last"

_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean"}
_CHANNELS_FIRST = {"AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "MaxPool"}
_REARRANGING = {"Cast", "Identity", "Pad", "Reshape", "Slice", "Transpose"}
_TOKEN_MAKERS = {"Add", "LayerNormalization"}  # what a transformer's blocks end in


@dataclass(frozen=True)
class Cut:
    name: str
    tensor: str
    position: int  # among the backbone's cuts
    shape: Shape  # of one image at the native size, without the batch axis
    channel_axis: int  # counting the batch axis
    work: float  # the share of the backbone's multiplications that lie before it
    ends_block: bool  # the cuts that the planner tries: no free step follows that it could include
    gives: str = "features"  # or, for a classifier's own output, "logits" or "probabilities"


def find_cuts(
    model: onnx.ModelProto, image: ImageInput, size: tuple[int, int], batch: int
) -> list[Cut]:
    """Every feature map that all paths from the image pass through, up to the classifier."""
    nodes = list(_data_nodes(model.graph, image.name))
    measured = {name for node in nodes for name in (node.output[0], *_factors(node))}
    shapes, _ = Probe(model, image, shapes=sorted(measured)).run(batch, size)
    axes = _channel_axes(nodes, image)
    bottlenecks = set(_bottlenecks(nodes, image.name))

    cuts: list[Cut] = []
    work = 0
    for node in nodes:
        tensor = node.output[0]
        work += _multiplications(node, shapes)
        if tensor not in bottlenecks or not work:
            continue
        shape = shapes[tensor]
        axis = axes[tensor] if len(shape) == 4 else len(shape) - 1
        if len(shape) < 3 or (node.op_type in _POOLS and math.prod(shape[1:]) == shape[axis]):
            break  # the classifier's pooling or flattening
        is_map = len(shape) == 4 or (len(shape) == 3 and node.op_type in _TOKEN_MAKERS)
        if is_map and shape[0] == batch and axis and node.op_type not in _REARRANGING:
            cuts.append(Cut(tensor, tensor, len(cuts), shape[1:], axis, work, ends_block=True))
    if not cuts:
        raise BackboneError(
            "The backbone has no feature map at which it splits in two. "
            "Offramp needs a convolutional network or vision transformer."
        )
    work_of_next = [*(cut.work for cut in cuts[1:]), math.inf]
    return [
        replace(cut, work=cut.work / cuts[-1].work, ends_block=following > cut.work)
        for cut, following in zip(cuts, work_of_next, strict=True)
    ]


def evenly_spaced(cuts: Sequence[Cut], shares: Sequence[float]) -> list[Cut]:
    """The block ends nearest to some shares of the work, in order and without repeats."""
    ends = [cut for cut in cuts if cut.ends_block]
    nearest = {min(ends, key=lambda cut: abs(cut.work - share)) for share in shares}
    return [cut for cut in ends if cut in nearest]


def _data_nodes(graph: onnx.GraphProto, image: str) -> Iterator[onnx.NodeProto]:
    """The nodes that compute on pixels, as opposed to weights or shapes."""
    data = {image}
    for node in graph.node:
        if node.op_type not in SHAPE_READERS and not data.isdisjoint(inputs_of(node)):
            data.update(node.output)
            yield node


def _bottlenecks(nodes: Sequence[onnx.NodeProto], image: str) -> Iterator[str]:
    """Tensors that are at some moment the only one still to be read."""
    last_read = {name: index for index, node in enumerate(nodes) for name in inputs_of(node)}
    last_read[nodes[-1].output[0]] = len(nodes)
    alive = {image}
    for index, node in enumerate(nodes):
        alive = {name for name in (*alive, *node.output) if last_read.get(name, 0) > index}
        if alive == {node.output[0]}:
            yield node.output[0]


def _channel_axes(nodes: Sequence[onnx.NodeProto], image: ImageInput) -> dict[str, int]:
    """Follow the channels through the operators; sizes cannot tell, as in a 16 × 16 × 16 map."""
    axes = {image.name: 3 if image.channels_last else 1}
    for node in nodes:
        axis = next(axes[name] for name in inputs_of(node) if name in axes)
        if node.op_type in _CHANNELS_FIRST:
            axis = 1
        elif node.op_type in ("LayerNormalization", "MatMul"):
            axis = 3
        elif node.op_type == "Transpose" and node.attribute and len(node.attribute[0].ints) == 4:
            axis = list(node.attribute[0].ints).index(axis)
        axes.update(dict.fromkeys(node.output, axis))
    return axes


def _factors(node: onnx.NodeProto) -> Sequence[str]:
    return node.input[:2] if node.op_type in ("Conv", "FusedConv", "Gemm", "MatMul") else ()


def _multiplications(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> int:
    if not _factors(node):
        return 0
    left, right = (shapes[name] for name in _factors(node))
    each = math.prod(right[1:]) if node.op_type.endswith("Conv") else left[-1]
    return math.prod(shapes[node.output[0]]) * each
