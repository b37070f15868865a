"""From the host's uint8 image to what a backbone's first layer takes, as ONNX nodes.

Operators that step over three channels at a time are several times slower than those that run
along whole rows. So shrinking, reordering the colours and normalising are two matrix products, one
over small blocks of rows and one over small blocks of pixels.
"""

import math

import numpy as np
import onnx_ir as ir

from offramp.format.metadata import Recipe
from offramp_calibrate.evidence import Floats
from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import Size
from offramp_export.precision.network import Network

_LARGEST_BLOCK = 16  # pixels out; the products' time grows with it
_PLAIN_BLOCK = 8  # pixels, where nothing is shrunk
_COLOURS = {
    "rgb": np.eye(3),
    "bgr": np.eye(3)[::-1],
    "grey": np.array([[0.299], [0.587], [0.114]]),  # ITU-R BT.601, as in Pillow and OpenCV
}


def prepared(graph: Builder, image: ir.Value, network: Network, size: Size) -> ir.Value:
    pixels, source = graph.cast(image, np.float32), network.recipe.size
    if any(
        want // math.gcd(have, want) > _LARGEST_BLOCK
        for have, want in zip(source, size, strict=True)
    ):
        pixels, source = _resized(graph, pixels, source, size), size
    if source[0] != size[0]:
        shares = _area_shares(source[0], size[0])
        blocks = graph.op("Reshape", pixels, graph.integers(-1, len(shares), 3 * source[1]))
        pixels = graph.op("MatMul", graph.constant(shares.T), blocks)
    pixels = _along_rows(graph, pixels, _area_shares(source[1], size[1]), network.recipe)
    pixels = graph.op("Reshape", pixels, graph.integers(-1, *size, len(network.recipe.mean)))
    if not network.backbone.image.channels_last:
        pixels = graph.op("Transpose", pixels, perm=[0, 3, 1, 2])
    if network.input_dtype.kind != "f":
        pixels = graph.op("Round", pixels)
    return graph.cast(pixels, network.input_dtype)


def _along_rows(graph: Builder, pixels: ir.Value, shares: Floats, recipe: Recipe) -> ir.Value:
    weights = np.kron(shares, _COLOURS[recipe.colours] / recipe.std)
    offsets = np.tile(-np.divide(recipe.mean, recipe.std), shares.shape[1])
    blocks = graph.op("Reshape", pixels, graph.integers(-1, len(weights)))
    return graph.op("Gemm", blocks, graph.constant(weights), graph.constant(offsets))


def _area_shares(have: int, want: int) -> Floats:
    """Old × new pixels of a block that repeats along the side. A new one is its area's mean."""
    if have == want:
        return np.eye(max(block for block in range(1, _PLAIN_BLOCK + 1) if have % block == 0))
    old, new = (side // math.gcd(have, want) for side in (have, want))
    return np.asarray(np.eye(old).repeat(new, axis=1).reshape(old, new, old).mean(axis=2))


def _resized(graph: Builder, pixels: ir.Value, source: Size, target: Size) -> ir.Value:
    """For sizes with no small block in common: a box filter, and then bilinear steps."""
    pixels = graph.op("Transpose", pixels, perm=[0, 3, 1, 2])
    box = min(have // want for have, want in zip(source, target, strict=True))
    if box > 1:
        pixels = graph.op("AveragePool", pixels, kernel_shape=[box, box], strides=[box, box])
    # Resize rounds its output size down, so aim a hair above it.
    scales = [(want + 1e-3) / (have // box) for have, want in zip(source, target, strict=True)]
    pixels = graph.op("Resize", pixels, None, graph.constant([1, 1, *scales]), mode="linear")
    return graph.op("Transpose", pixels, perm=[0, 2, 3, 1])
