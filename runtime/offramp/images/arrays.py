"""Pixels that a program already holds: NumPy arrays, and whatever NumPy can view."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from offramp.errors import ImageError

_CHANNELS = (1, 3, 4)
_EXPECTED = "a uint8 or uint16 array of height × width, with 3 or 4 channels or none"


def is_array(source: object) -> bool:
    if isinstance(source, memoryview):  # a flat one holds a file
        return source.ndim > 1
    protocols = ("__array__", "__array_interface__")
    is_other = isinstance(source, Image.Image | str | bytes)
    return not is_other and any(hasattr(source, protocol) for protocol in protocols)


def is_one_frame(source: Any) -> bool:
    """As opposed to a stack of them. Three grey frames look like one in colour, and count so."""
    shape = tuple(getattr(source, "shape", ()))
    has_channels = len(shape) == 3 and (shape[2] in _CHANNELS or shape[0] in (1, 3))
    return isinstance(source, Image.Image) or len(shape) == 2 or has_channels


def as_pixels(source: Any, bgr: bool = False) -> NDArray[Any]:
    """Height × width, or height × width × RGB or RGBA. It is a view where it can be."""
    try:
        array = given = np.asarray(source)
    except (TypeError, RuntimeError, ValueError) as error:  # such as a tensor on a GPU
        raise ImageError(f"NumPy cannot view this {type(source).__name__}: {error}") from error
    if array.ndim == 3 and array.shape[2] not in _CHANNELS:  # PyTorch puts the channels first
        array = array.transpose(1, 2, 0)
    is_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
    if not (is_picture and array.size and array.dtype.kind == "u" and array.itemsize <= 2):
        raise ImageError(f"expected {_EXPECTED}, got {given.dtype} of shape {given.shape}")
    if array.shape[2:] == (1,):
        return array[..., 0]
    return array[..., [2, 1, 0, 3][: array.shape[2]]] if bgr and array.ndim == 3 else array
