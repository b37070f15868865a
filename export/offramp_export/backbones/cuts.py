"""Find the places where a graph splits cleanly in two."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from offramp.errors import BackboneError
from offramp_export.graph.image_input import ImageInput, Size
from offramp_export.graph.probes import Probe, Shape
from offramp_export.graph.walking import SHAPE_READERS, inputs_of, name_of

LAST = "last"

_POOLS = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMean"}
_CHANNELS_FIRST = {"AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "MaxPool"}
_REARRANGING = {"Cast", "Identity", "Pad", "Reshape", "Slice", "Transpose"}
_TOKEN_MAKERS = {"Add", "LayerNormalization"}  # what a transformer's blocks end in
_MOST_OF_THE_WORK = 0.8


@dataclass(frozen=True)
class Cut:
    name: str
    tensor: str
    position: int  # among the backbone's cuts
    shape: Shape  # of one image at the native size, without the batch axis
    channel_axis: int  # counting the batch axis
    multiplications: int  # before it, for one image
    work: float  # those as a share of the backbone's
    ends_block: bool  # the cuts that the planner tries: no free step follows that it could include

    @property
    def is_flat(self) -> bool:
        """Only a classifier's output is."""
        return len(self.shape) == 1

    @property
    def to_channels_last(self) -> list[int]:
        """The order of its tensor's axes that puts the channels last."""
        others = [axis for axis in range(len(self.shape) + 1) if axis != self.channel_axis]
        return [*others, self.channel_axis]


def find_cuts(model: ir.Model, image: ImageInput, size: Size, batch: int) -> list[Cut]:
    """Every feature map that all paths from the image pass through, up to the classifier."""
    nodes = list(_data_nodes(model.graph))
    measured = {name for node in nodes for name in (name_of(node.outputs[0]), *_factors(node))}
    shapes, _ = Probe(model, image, shapes=sorted(measured)).run(batch, size)
    axes = _channel_axes(nodes, image)
    bottlenecks = set(_bottlenecks(nodes, model.graph.inputs[0]))

    # A flat or pooled tensor is the classifier's only if no work on many positions follows it.
    end = max((i for i, x in enumerate(nodes) if _works_on_positions(x, shapes, batch)), default=0)

    cuts: list[Cut] = []
    work, latest = 0, None
    for index, node in enumerate(nodes):
        tensor = name_of(node.outputs[0])
        work += _multiplications(node, shapes)
        if tensor not in bottlenecks or not work:
            continue
        shape = shapes[tensor]
        axis = axes[tensor] if len(shape) == 4 else len(shape) - 1
        if len(shape) < 3 or (node.op_type in _POOLS and math.prod(shape[1:]) == shape[axis]):
            if index > end:
                break
        elif len(shape) <= 4 and shape[0] == batch and axis:
            latest = Cut(tensor, tensor, len(cuts), shape[1:], axis, work // batch, work, True)
            is_map = len(shape) == 4 or node.op_type in _TOKEN_MAKERS
            cuts += [latest] * (is_map and node.op_type not in _REARRANGING)
    # Whatever operator it comes from, the last map must not leave much of the network behind it.
    if latest and cuts and cuts[-1].work < _MOST_OF_THE_WORK * latest.work:
        cuts.append(latest)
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


def named_after(layers: Mapping[str, str | None], cuts: Sequence[Cut]) -> list[Cut]:
    """Each cut takes the name of the first layer that ends in it.

    One that lies within a layer, as after a transformer block's attention, is a part of that layer.
    """
    first_names = {tensor: layer for layer, tensor in reversed([*layers.items()])}
    named: list[Cut] = []
    within: list[Cut] = []
    for cut in cuts:
        if (layer := first_names.get(cut.tensor)) is None:
            within.append(cut)
            continue
        named += [replace(x, name=f"{layer}.part{number}") for number, x in enumerate(within, 1)]
        named.append(replace(cut, name=layer))
        within = []
    return [*named, *within]


def evenly_spaced(cuts: Sequence[Cut], shares: Sequence[float]) -> list[Cut]:
    """The block ends nearest to some shares of the work, in order and without repeats."""
    ends = [cut for cut in cuts if cut.ends_block]
    nearest = {min(ends, key=lambda cut: abs(cut.work - share)) for share in shares}
    return [cut for cut in ends if cut in nearest]


def _data_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes that compute on pixels, as opposed to weights or shapes."""
    data = set(graph.inputs)
    for node in graph:
        if node.op_type not in SHAPE_READERS and not data.isdisjoint(inputs_of(node)):
            data.update(node.outputs)
            yield node


def _bottlenecks(nodes: Sequence[ir.Node], image: ir.Value) -> Iterator[str]:
    """Tensors that are at some moment the only one still to be read."""
    last_read = {value: index for index, node in enumerate(nodes) for value in inputs_of(node)}
    last_read[nodes[-1].outputs[0]] = len(nodes)
    alive = {image}
    for index, node in enumerate(nodes):
        alive = {value for value in (*alive, *node.outputs) if last_read.get(value, 0) > index}
        if alive == {node.outputs[0]}:
            yield name_of(node.outputs[0])


def _channel_axes(nodes: Sequence[ir.Node], image: ImageInput) -> dict[str | None, int]:
    """Follow the channels through the operators; sizes cannot tell, as in a 16 × 16 × 16 map."""
    axes: dict[str | None, int] = {image.name: 3 if image.channels_last else 1}
    for node in nodes:
        axis = next(axes[value.name] for value in inputs_of(node) if value.name in axes)
        if node.op_type in _CHANNELS_FIRST:
            axis = 1
        elif node.op_type in ("LayerNormalization", "MatMul"):
            axis = 3
        elif (
            node.op_type == "Transpose" and len(order := node.attributes.get_ints("perm", ())) == 4
        ):
            axis = list(order).index(axis)
        axes.update({value.name: axis for value in node.outputs})
    return axes


def _factors(node: ir.Node) -> Sequence[str]:
    multiplies = node.op_type in ("Conv", "FusedConv", "Gemm", "MatMul")
    return [name_of(value) for value in node.inputs[:2]] if multiplies else ()


def _works_on_positions(node: ir.Node, shapes: Mapping[str, Shape], batch: int) -> bool:
    if not _factors(node):
        return False
    shape = shapes[name_of(node.outputs[0])]
    return math.prod(shape) > batch * shape[1 if node.op_type.endswith("Conv") else -1]


def _multiplications(node: ir.Node, shapes: Mapping[str, Shape]) -> int:
    if not _factors(node):
        return 0
    left, right = (shapes[name] for name in _factors(node))
    each = math.prod(right[1:]) if node.op_type.endswith("Conv") else left[-1]
    return math.prod(shapes[name_of(node.outputs[0])]) * each
