"""The one graph builder: a stretch of the backbone, with pooled features wherever they are wanted.

Feature extraction, timing and the final stages all use it, so they compute the same numbers.
"""

import math

import numpy as np
import onnx
from numpy.typing import NDArray

from offramp.devices.executors import ACTIVATION, IMAGE, NEXT_ACTIVATION
from offramp_export.backbones.backbone import Backbone, Geometry, Size
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.building import Builder, nodes_behind, tensor_type
from offramp_export.precision.converting import Network

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow and OpenCV


class Slice(Builder):
    """The network from `start`, or from the image, to `end`, at one input size."""

    def __init__(self, network: Network, size: Size, start: Cut | None, end: Cut) -> None:
        super().__init__(network.model)
        geometry = network.backbone.geometry(size)
        assert geometry, "sizes are checked when exits are chosen"
        self._network, self._geometry, self._end = network, geometry, end
        self.batch: str | int = "batch" if network.backbone.batchable else 1
        if start is None:
            first = network.backbone.image.name
            self.input = tensor_type(IMAGE, np.uint8, [self.batch, *network.recipe.size, 3])
            self._preprocess(size, first)
        else:
            first = network.tensor_at(start)[0]
            self.input = self._activation_type(ACTIVATION, start)
            undo = np.argsort(_channels_last(start)).tolist()
            self.op("Transpose", ACTIVATION, perm=undo, name=first)
        self._copy_backbone(first, network.tensor_at(end)[0])

    def hand_over(self) -> onnx.ValueInfoProto:
        """Output the activation at the end, in its own precision.

        It goes channels last, as the INT8 and CUDA kernels hold it, so that ONNX Runtime cancels
        this Transpose and the next stage's against its own.
        """
        tensor = self._network.tensor_at(self._end)[0]
        self.op("Transpose", tensor, perm=_channels_last(self._end), name=NEXT_ACTIVATION)
        return self._activation_type(NEXT_ACTIVATION, self._end)

    def features(self, cut: Cut, pooling: str) -> str:
        """Pool a cut into one float32 vector an image.

        "average" is the paper's global average. "grid" adds the four quarters' averages and takes
        signed square roots. "none" keeps the whole map. A classifier's output gives its logits.
        """
        if cut.gives != "features":
            return self._logits(cut)
        tensor, _, quantisation = self._network.tensor_at(cut)
        *extent, channels = _shape_at(self._geometry, cut)
        tensor = self.op("Transpose", tensor, perm=_channels_last(cut))
        if quantisation:
            tensor = self.op("DequantizeLinear", tensor, *quantisation)
        else:
            tensor = self.cast(tensor, np.float32)  # sums overflow in FP16
        if pooling == "none":
            return self.op("Flatten", tensor)
        regions = pooling_regions(extent, pooling)
        positions = self.op("Reshape", tensor, self.integers(0, math.prod(extent), channels))
        pooled = self.op("Flatten", self.op("MatMul", self.constant(regions), positions))
        if pooling == "grid":
            root = self.op("Sqrt", self.op("Abs", pooled))
            pooled = self.op("Mul", self.op("Sign", pooled), root)
        return pooled

    def _logits(self, cut: Cut) -> str:
        values = self.op(
            "Reshape", self.cast(cut.tensor, np.float32), self.integers(-1, *cut.shape)
        )
        is_binary = cut.shape == (1,)
        if cut.gives == "logits":
            return self.op("Mul", values, self.constant([-0.5, 0.5])) if is_binary else values
        if is_binary:
            values = self.op("Concat", self.op("Sub", self.constant(1), values), values, axis=1)
        return self.op("Log", self.op("Max", values, self.constant(1e-20)))

    def _preprocess(self, size: Size, name: str) -> None:
        recipe, image = self._network.recipe, self._network.backbone.image
        pixels = self.cast(self.op("Transpose", IMAGE, perm=[0, 3, 1, 2]), np.float32)
        if size != recipe.size:
            pixels = self._shrink(pixels, recipe.size, size)
        if recipe.colours == "bgr":
            pixels = self.op("Gather", pixels, self.integers(2, 1, 0), axis=1)
        elif recipe.colours == "grey":
            weighted = self.op("Mul", pixels, self.constant(np.reshape(_LUMA, (3, 1, 1))))
            pixels = self.op("ReduceSum", weighted, self.integers(1))
        pixels = self.op("Sub", pixels, self.constant(np.reshape(recipe.mean, (-1, 1, 1))))
        pixels = self.op("Mul", pixels, self.constant(1 / np.reshape(recipe.std, (-1, 1, 1))))
        if image.channels_last:
            pixels = self.op("Transpose", pixels, perm=[0, 2, 3, 1])
        if self._network.input_dtype.kind != "f":
            pixels = self.op("Round", pixels)
        self.cast(pixels, self._network.input_dtype, name)

    def _shrink(self, pixels: str, source: Size, target: Size) -> str:
        """A box filter and then bilinear steps: a quarter of the time of an antialiased Resize."""
        box = min(have // want for have, want in zip(source, target, strict=True))
        if box > 1:
            pixels = self.op("AveragePool", pixels, kernel_shape=[box, box], strides=[box, box])
        # Resize rounds its output size down, so aim a hair above it.
        scales = [(want + 1e-3) / (have // box) for have, want in zip(source, target, strict=True)]
        return self.op("Resize", pixels, "", self.constant([1, 1, *scales]), mode="linear")

    def _copy_backbone(self, first: str, last: str) -> None:
        """A Shape node may read a tensor from before the cut, so each becomes its known value."""
        readings = self._geometry.shape_readings
        nodes = [node for node in self.source.graph.node if node.output[0] not in readings]
        batch = self.op("Squeeze", self.op("Shape", self.input.name, end=1))
        for name, (slope, offset) in readings.items():
            rest = self.constant(offset, np.int64)
            if slope.any():
                scaled = self.op("Mul", batch, self.constant(slope, np.int64))
                self.op("Add", scaled, rest, name=name)
            else:
                self.op("Identity", rest, name=name)
        self.nodes.extend(nodes_behind(nodes, [last], given=[first]))

    def _activation_type(self, name: str, cut: Cut) -> onnx.ValueInfoProto:
        dtype = self._network.tensor_at(cut)[1]
        return tensor_type(name, dtype, [self.batch, *_shape_at(self._geometry, cut)])


def feature_count(backbone: Backbone, cut: Cut, size: Size, pooling: str) -> int:
    if cut.gives != "features":
        return max(2, cut.shape[0])
    geometry = backbone.geometry(size)
    assert geometry
    *extent, channels = _shape_at(geometry, cut)
    regions = math.prod(extent) if pooling == "none" else len(pooling_regions(extent, pooling))
    return regions * channels


def _shape_at(geometry: Geometry, cut: Cut) -> list[int]:
    return [geometry.shapes[cut.tensor][axis - 1] for axis in _channels_last(cut)[1:]]


def _channels_last(cut: Cut) -> list[int]:
    others = [axis for axis in range(len(cut.shape) + 1) if axis != cut.channel_axis]
    return [*others, cut.channel_axis]


def pooling_regions(extent: list[int], pooling: str) -> NDArray[np.float64]:
    """Averaging weights, regions × positions, for a map's height and width or for its tokens."""
    masks = [np.ones(extent, bool)]
    if pooling == "grid" and len(extent) == 1:
        masks.append(np.arange(extent[0]) == 0)  # a transformer's class token
    elif pooling == "grid" and min(extent) > 1:
        # The halves of an odd side share its middle.
        firsts = [np.arange(side) < (side + 1) // 2 for side in extent]
        rows, columns = ((first, first[::-1]) for first in firsts)
        masks += [np.outer(row, column) for row in rows for column in columns]
    regions = np.reshape(np.array(masks, dtype=np.float64), (len(masks), -1))
    return np.asarray(regions / regions.sum(axis=1, keepdims=True))
