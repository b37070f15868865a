"""From the host's uint8 image to what a backbone's first layer takes, as ONNX nodes."""

import numpy as np
import onnx_ir as ir

from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import Size
from offramp_export.precision.network import Network

_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow and OpenCV


def prepared(graph: Builder, image: ir.Value, network: Network, size: Size) -> ir.Value:
    recipe = network.recipe
    pixels = graph.cast(graph.op("Transpose", image, perm=[0, 3, 1, 2]), np.float32)
    if size != recipe.size:
        pixels = _shrunk(graph, pixels, recipe.size, size)
    if recipe.colours == "bgr":
        pixels = graph.op("Gather", pixels, graph.integers(2, 1, 0), axis=1)
    elif recipe.colours == "grey":
        weighted = graph.op("Mul", pixels, graph.constant(np.reshape(_LUMA, (3, 1, 1))))
        pixels = graph.op("ReduceSum", weighted, graph.integers(1))
    pixels = graph.op("Sub", pixels, graph.constant(np.reshape(recipe.mean, (-1, 1, 1))))
    pixels = graph.op("Mul", pixels, graph.constant(1 / np.reshape(recipe.std, (-1, 1, 1))))
    if network.backbone.image.channels_last:
        pixels = graph.op("Transpose", pixels, perm=[0, 2, 3, 1])
    if network.input_dtype.kind != "f":
        pixels = graph.op("Round", pixels)
    return graph.cast(pixels, network.input_dtype)


def _shrunk(graph: Builder, pixels: ir.Value, source: Size, target: Size) -> ir.Value:
    """A box filter and then bilinear steps: a quarter of the time of an antialiased Resize."""
    box = min(have // want for have, want in zip(source, target, strict=True))
    if box > 1:
        pixels = graph.op("AveragePool", pixels, kernel_shape=[box, box], strides=[box, box])
    # Resize rounds its output size down, so aim a hair above it.
    scales = [(want + 1e-3) / (have // box) for have, want in zip(source, target, strict=True)]
    return graph.op("Resize", pixels, None, graph.constant([1, 1, *scales]), mode="linear")
