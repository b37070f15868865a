"""The form in which a network takes its image."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from offramp.errors import BackboneError
from offramp_export.graph.walking import array, name_of

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class ImageInput:
    name: str
    dtype: np.dtype[np.generic]
    channels: int
    channels_last: bool
    batch: int | None  # as the file fixes them
    size: Size | None

    def shape(self, batch: int | str, height: int | str, width: int | str) -> list[int | str]:
        if self.channels_last:
            return [batch, height, width, self.channels]
        return [batch, self.channels, height, width]


def find_image_input(graph: ir.Graph) -> ImageInput:
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if len(inputs) != 1:
        names = ", ".join(map(name_of, inputs))
        raise BackboneError(f"A backbone takes one input, the image. This one takes: {names}.")
    (image,) = inputs
    dims = [dim if isinstance(dim, int) and dim > 0 else None for dim in image.shape or ()]
    if len(dims) == 4 and dims[1] is None and dims[3] is None:
        dims[1] = _channels_of_first_convolution(graph)
    if len(dims) != 4 or not {dims[1], dims[3]} & {1, 3}:
        shown = " × ".join(str(dim or "?") for dim in dims)
        raise BackboneError(
            f"The backbone's input is {shown or 'of no stated shape'}. It must be a batch of "
            "images with 1 or 3 channels, first or last."
        )
    channels_last = dims[1] not in (1, 3)
    channels, height, width = (dims[3], dims[1], dims[2]) if channels_last else dims[1:]
    assert channels and image.dtype
    size = (height, width) if height and width else None
    return ImageInput(name_of(image), image.dtype.numpy(), channels, channels_last, dims[0], size)


def _channels_of_first_convolution(graph: ir.Graph) -> int | None:
    """For files that name every axis and fix none, as Hugging Face's exporter writes them."""
    for node in graph:
        if node.op_type == "Transpose":
            break
        if node.op_type == "Conv" and (weight := array(node.inputs[1])) is not None:
            return int(weight.shape[1])
    return None
