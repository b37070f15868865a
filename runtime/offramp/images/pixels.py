"""Render an opened image as a viewer does: upright, opaque, 8-bit sRGB, at the wanted size."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from offramp.images.depth import Reopen, White, deep_pixels
from offramp.images.framing import Framing

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

# `ImageOps.exif_transpose` also rewrites the metadata, which fails on some cameras' tags.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def render(
    image: Image.Image, size: tuple[int, int] | None, framing: Framing, white: White,
    reopen: Reopen | None = None,
) -> NDArray[np.uint8]:  # fmt: skip
    """Return height × width × 3 RGB pixels, leaving `image` as it was."""
    deep = deep_pixels(image, reopen)
    image.load()  # before its tags are read, since TIFF turns itself upright as it loads
    profile, turn = image.info.get("icc_profile"), _turn(image)
    if deep:
        hidden, image = image.info.get("transparency"), deep.eight_bit(white)
        if hidden is not None:
            is_hidden = np.atleast_3d(deep.values == hidden).all(axis=2)
            image.paste("white", mask=Image.fromarray(is_hidden))
    image = _opaque(image if turn is None else image.transpose(turn))
    height, width = size or (image.height, image.width)
    # Colours are converted late, when there are few pixels left and grey is still one channel.
    image = _srgb(framing.resized(image, width, height), profile)
    if image.size != (width, height):
        left, top = (width - image.width) // 2, (height - image.height) // 2
        image = image.crop((-left, -top, width - left, height - top))  # the outside is black
    return np.asarray(image)


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows the picture whatever is wrong with its metadata
        return None


def _opaque(image: Image.Image) -> Image.Image:
    """Return a grey, RGB or CMYK image, with what was transparent laid on white."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == "CMYK" else _converted(image, mode)
    layer = _converted(image, mode + "A")
    background = Image.new(mode, image.size, "white")
    background.paste(layer, mask=layer)
    return background


def _srgb(image: Image.Image, profile: object) -> Image.Image:
    transform = _transform_to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    return transform.apply(image) if transform else _converted(image, "RGB")


@lru_cache(maxsize=8)  # a camera puts the same profile in every picture
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCmsTransform | None:
    from PIL import ImageCms

    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # damaged, or for another mode: viewers ignore it too
        return None


def _converted(image: Image.Image, mode: str) -> Image.Image:
    """Convert without the copy that Pillow makes when the mode is right already."""
    return image if image.mode == mode else image.convert(mode)
