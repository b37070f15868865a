"""Pixels of more than 8 bits. Their files do not say which value is white, so a model does."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from offramp.errors import ImageError

type White = float | Literal["unknown", "guess"]
"""A model that saw no deep image does not know it. Format 1 guesses it from each image."""

FULL_RANGE = 2**16 - 1
_SENSOR_WHITES = (2**10 - 1, 2**12 - 1, 2**14 - 1, FULL_RANGE)
_HOT_SHARE = 0.001  # of the pixels; so few may be stuck at any value
_OVERSHOOT = 1.5  # filters take floats that were in 0..1 a little past it
_SWAPPED = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

Reopen = Callable[[], Image.Image]


class Deep(NamedTuple):
    values: NDArray[np.float32]  # height × width, or × 3 or 4
    is_float: bool = False
    is_negative: bool = False  # whether 0 is white
    lacks_low_bits: bool = False

    @property
    def peak(self) -> float:
        """The brightest value, apart from hot pixels."""
        colours = self.values[..., :3] if self.values.ndim == 3 else self.values
        return float(np.quantile(colours, 1 - _HOT_SHARE, method="lower"))

    def eight_bit(self, white: White) -> Image.Image:
        level = self._level(white)
        if self.lacks_low_bits and level < FULL_RANGE:
            raise ImageError(
                f"white is {level:g}, but only the top 8 of this 16-bit colour image's bits can be "
                "read; give the path or bytes of a plain RGB PNG or TIFF"
            )
        scaled = self.values * np.float32(255 / level)
        if scaled.shape[2:] == (4,):  # opacity always takes the full range
            scaled[..., 3] *= level / FULL_RANGE
        pixels = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
        return Image.fromarray(255 - pixels if self.is_negative else pixels)

    def _level(self, white: White) -> float:
        if not isinstance(white, str):
            return white
        if white == "guess":
            whites = (1, 255, *_SENSOR_WHITES) if self.is_float else _SENSOR_WHITES
            return FULL_RANGE if self.values.ndim == 3 else _least(whites, float(self.values.max()))
        if not (peak := self.peak) or (level := white_for(peak, self.is_float)) == FULL_RANGE:
            return FULL_RANGE
        if self.is_float and level <= 255:
            return level
        raise ImageError(
            "the image has more than 8 bits, and may be dark or from a sensor of 10 to 14; the "
            "model saw none like it, so export it with --white, or scale the image to 8 bits"
        )


def white_for(peak: float, is_float: bool) -> float:
    """The smallest usual range that holds a value."""
    return 1 if is_float and peak <= _OVERSHOOT else _least([255, *_SENSOR_WHITES], peak)


def _least(whites: Sequence[float], peak: float) -> float:
    return next((white for white in whites if white >= peak), peak)


def deep_pixels(image: Image.Image, reopen: Reopen | None = None) -> Deep | None:
    """Those of an image that is not yet loaded, or None, at no cost, if it has only 8 bits."""
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image)
    tiles = getattr(image, "tile", None)
    if tiles and image.mode in ("RGB", "RGBA") and _is_deep(tiles[0]):
        return _deep_colour(image, _raw_mode(tiles[0]), reopen)
    return None


def _deep_grey(image: Image.Image) -> Deep:
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    deep = Deep(values, image.mode == "F")
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) != 0:
        return deep
    # Pillow leaves these as negatives. Their black may be the sensor's top value, or the file's.
    flipped = deep._replace(values=FULL_RANGE - values)
    is_from_top = flipped.peak < deep.peak <= FULL_RANGE
    return flipped if is_from_top else deep._replace(is_negative=True)


def _is_deep(tile: Any) -> bool:
    return _raw_mode(tile)[-4:] in (";16B", ";16L", ";16N") or (
        tile.codec_name == "ppm" and tile.args[1] == FULL_RANGE
    )


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _deep_colour(image: Image.Image, raw_mode: str, reopen: Reopen | None) -> Deep:
    """Pillow keeps each value's high byte. Told the other byte order, it keeps the low one."""
    high = np.array(image, np.float32)
    if not (reopen and raw_mode.startswith(("RGB;", "RGBA;", "RGBX;"))):
        return Deep(257 * high, lacks_low_bits=True)
    again: Any = reopen()
    swapped = raw_mode[:-1] + _SWAPPED[raw_mode[-1]]
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    return Deep(256 * high + np.asarray(again))
