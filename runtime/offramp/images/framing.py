"""How a picture takes the size and shape of a network's input."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from PIL import Image

from offramp.images.filters import Interpolation, resized

type Fit = Literal["squash", "crop", "pad"]

_MOST_CUT_AWAY = 50  # times the input; a sliver that was resized whole could fill the memory


class Framing(NamedTuple):
    """A `crop_fraction` with a Pillow filter is exactly torchvision's Resize and CenterCrop."""

    fit: Fit = "squash"
    crop_fraction: float | None = None
    interpolation: Interpolation = "bicubic"

    def __str__(self) -> str:
        fraction = "" if self.keeps_all else f", crop fraction {self.crop_fraction:g}"
        return f"{self.fit}{fraction}, {self.interpolation}"

    @property
    def keeps_all(self) -> bool:
        """Of a picture that has the input's size already."""
        return self.crop_fraction in (None, 1)

    def least_decoded(self, size: tuple[int, int]) -> int | None:
        """The side down to which a JPEG may be shrunk as it is decoded, if at all."""
        if self.crop_fraction is not None:
            return None
        return math.ceil(max(size) * (1.5 if self.interpolation == "fast" else 2))

    def before_cropping(self, side: int) -> int:
        return math.floor(side / (self.crop_fraction or 1) + 1e-6)

    def resized(self, image: Image.Image, width: int, height: int) -> Image.Image:
        """At most of that size. One that is smaller is to be padded."""
        if image.size == (width, height) and self.keeps_all:
            return image
        outer = self.before_cropping(width), self.before_cropping(height)
        scales = outer[0] / image.width, outer[1] / image.height
        whole: tuple[float, float] = outer
        if self.fit == "pad":
            whole = _each(image, lambda side: max(1, round(side * min(scales))))
        elif self.fit == "crop" and self.crop_fraction is None:
            whole = _each(image, lambda side: side * max(scales))
        elif self.fit == "crop":
            whole = _each(image, lambda side: math.floor(side * max(scales) + 1e-6))
        width, height = min(width, round(whole[0])), min(height, round(whole[1]))
        left, top = max(0, whole[0] - width) / 2, max(0, whole[1] - height) / 2
        if self.crop_fraction is not None and math.prod(whole) < _MOST_CUT_AWAY * width * height:
            left, top = round(left), round(top)
            image = resized(image, (int(whole[0]), int(whole[1])), self.interpolation)
            return image.crop((left, top, left + width, top + height))
        left, top = left * image.width / whole[0], top * image.height / whole[1]
        centre = left, top, image.width - left, image.height - top
        return resized(image, (width, height), self.interpolation, centre)


def _each(image: Image.Image, length: Callable[[int], float]) -> tuple[float, float]:
    return length(image.width), length(image.height)
