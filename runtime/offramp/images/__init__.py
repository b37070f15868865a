"""From files, bytes and arrays to the pixels that a model takes."""

from offramp.images.reading import read_image

__all__ = ["read_image"]
