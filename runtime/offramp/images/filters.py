"""The resizing filters. A model always runs with the one that it was fitted with."""

from importlib.util import find_spec
from typing import Literal

from PIL import Image

type Interpolation = Literal["fast", "bicubic", "bilinear"]
"""The last two are Pillow's. "fast" is bicubic with the height first, to within rounding."""

Box = tuple[float, float, float, float]  # left, top, right and bottom

_HAS_SIMD_RESIZER = find_spec("cykooz_resizer") is not None  # it has no wheels for Linux on ARM
_LONGEST_COPIED_SIDE = 2048  # copying a larger image out of Pillow undoes the gain
_MOST_ADDED_PIXELS = 2**22  # by resizing the height first, which enlarges a wide sliver


def resized(
    image: Image.Image, size: tuple[int, int], interpolation: Interpolation, box: Box | None = None
) -> Image.Image:
    """A grey, RGB or CMYK image, or the `box` in it, at that width and height."""
    if interpolation != "fast":
        return image.resize(size, Image.Resampling[interpolation.upper()], box)
    left, top, right, bottom = box = box or (0, 0, *image.size)
    is_small = max(image.size) <= _LONGEST_COPIED_SIDE
    if _HAS_SIMD_RESIZER and is_small and not _ends_on_a_pixel(left, right, size[0]):
        return _with_simd(image, size, box)
    bicubic = Image.Resampling.BICUBIC
    if image.width * (size[1] - image.height) > _MOST_ADDED_PIXELS:
        return image.resize(size, bicubic, box)
    lower = image.resize((image.width, size[1]), bicubic, (0, top, image.width, bottom))
    return lower.resize(size, bicubic, (left, 0, right, size[1]))


def _ends_on_a_pixel(left: float, right: float, width: int) -> bool:
    """Whether an enlarged row's first or last pixel is centred on one of the picture's.

    That pixel alone is then read for it. cykooz.resizer 4 keeps no columns beyond it, though the
    next new pixel needs them, and so reads outside its memory.
    """
    step = (right - left) / width
    centres = left + step / 2, right - step / 2
    return step < 1 and any(abs(centre % 1 - 0.5) < 1e-6 for centre in centres)


def _with_simd(image: Image.Image, size: tuple[int, int], box: Box) -> Image.Image:
    """Through bytes, since the resizer's own way to a PIL image relies on Pillow's internals."""
    import cykooz_resizer as simd

    kind = simd.PixelType[{"L": "U8", "RGB": "U8x3", "CMYK": "U8x4"}[image.mode]]
    left, top, right, bottom = box
    options = simd.ResizeOptions(
        resize_alg=simd.ResizeAlg.convolution(simd.FilterType.catmull_rom),
        use_alpha=False,
        crop_box=simd.CropBox(left, top, right - left, bottom - top),
    )
    source, result = simd.ImageData(*image.size, kind, image.tobytes()), simd.ImageData(*size, kind)
    simd.Resizer().resize(source, result, options)
    return Image.frombytes(image.mode, size, result.get_buffer())
