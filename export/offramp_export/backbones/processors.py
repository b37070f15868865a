"""The preprocessing that a Transformers repository states in its preprocessor_config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from offramp.images.filters import Interpolation
from offramp.images.framing import Fit, Framing
from offramp_export.backbones.imported import Normalisation
from offramp_export.graph.image_input import Size

_FILTERS: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_NEVER_CROPPED = 384  # ConvNeXt's processor squashes from this size on


class Processing(NamedTuple):
    size: Size | None = None
    normalisation: Normalisation | None = None
    framing: Framing | None = None


def read_processor(settings: Mapping[str, Any]) -> Processing:
    resized, keeps_shape = _sides(settings.get("size"))
    cropped = _sides(settings.get("crop_size"))[0] if settings.get("do_center_crop", True) else None
    size, framing = cropped or resized, None
    if size and resized and (interpolation := _FILTERS.get(int(settings.get("resample", 2)))):
        fraction = size[0] / resized[0]
        if share := settings.get("crop_pct"):  # then a plain number is the shorter side
            keeps_shape = size[0] < _NEVER_CROPPED or bool(cropped)
            fraction = share if keeps_shape else 1
        if str(settings.get("image_processor_type")).startswith("Levit") and keeps_shape:
            fraction *= 224 / 256  # its code enlarges the side that its settings state
        fit: Fit = "crop" if keeps_shape else "squash"
        framing = Framing(fit, fraction, interpolation) if fraction <= 1 else None
    return Processing(size, _normalisation(settings), framing)


def _sides(given: Any) -> tuple[Size | None, bool]:
    """A size, and whether it is only that of the shorter side."""
    if isinstance(given, int):
        return (given, given), False
    sides = dict(given or {})
    if sides.get("height") and sides.get("width"):
        return (sides["height"], sides["width"]), False
    return ((side, side), True) if (side := sides.get("shortest_edge")) else (None, False)


def _normalisation(settings: Mapping[str, Any]) -> Normalisation | None:
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    bgr = bool(settings.get("do_flip_channel_order"))
    if settings.get("do_normalize") and settings.get("image_mean") is not None:
        # These two are steps of EfficientNet's processor alone.
        if settings.get("rescale_offset") or settings.get("include_top"):
            return None
        return scaled_up(settings["image_mean"], settings["image_std"], scale, bgr)
    return scaled_up([0], [1], scale, bgr) if settings.get("do_rescale") else None


def scaled_up(mean: Any, std: Any, scale: float = 1 / 255, bgr: bool = False) -> Normalisation:
    """From a mean and a deviation of pixels that were first multiplied by `scale`."""
    mean, std = (np.divide(np.ravel(x), scale).round(3).tolist() for x in (mean, std))
    return {"mean": mean, "std": std, "bgr": bgr}
