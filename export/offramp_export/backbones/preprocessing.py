"""Settle how pictures become the backbone's input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from offramp.errors import UsageError
from offramp.format.metadata import Recipe
from offramp.images.filters import Interpolation
from offramp.images.framing import Fit, Framing
from offramp_export.backbones.backbone import Backbone
from offramp_export.graph.image_input import Size

USUAL_FRAMING = Framing(interpolation="fast")
PRESETS: dict[str, dict[str, Any]] = {
    "imagenet": {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)},
    "inception": {"mean": (127.5,), "std": (127.5,)},
    "caffe": {"mean": (103.939, 116.779, 123.68), "std": (1,), "bgr": True},
    "unit": {"mean": (0,), "std": (255,)},
    "none": {"mean": (0,), "std": (1,)},
}


def make_recipe(
    backbone: Backbone,
    preset: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    channel_order: str | None = None,
) -> Recipe:
    """`mean` and `std` are for pixels in 0..255, in the order of the network's channels."""
    if (mean is None) != (std is None) or (preset and mean is not None):
        raise UsageError(
            f"Give either --preprocess, or both --mean and --std, for {backbone.name}. If one of "
            "several files needs its own values, give --mean and --std for each."
        )
    if mean is not None and std is not None:
        chosen: Any = {"mean": mean, "std": std}
    else:
        chosen = PRESETS[preset] if preset else backbone.normalisation
    if chosen is None:
        raise UsageError(
            f"{backbone.name} does not say how its input is normalised, and a wrong guess loses "
            f"accuracy unnoticed. Give --preprocess {'|'.join(PRESETS)}, or --mean and --std."
        )
    channels = backbone.image.channels
    if not {len(chosen["mean"]), len(chosen["std"])} <= {1, channels}:
        raise UsageError(
            f"The backbone takes {channels} channel(s): --mean and --std need one value, or one "
            "for each channel."
        )
    own_order = "bgr" if chosen.get("bgr") else "rgb"
    colours = channel_order or own_order
    step = -1 if mean is None and colours != own_order else 1  # a preset's values go by colour
    means, stds = (
        tuple(map(float, chosen[key][::step])) * (channels // len(chosen[key]))
        for key in ("mean", "std")
    )
    _check_values(means, stds, backbone.image.dtype)
    return Recipe(*backbone.size, means, stds, "grey" if channels == 1 else colours)


def framing_for(
    classifier: Backbone | None, fit: Fit | None, crop_fraction: float | None,
    interpolation: Interpolation | None,
) -> Framing:  # fmt: skip
    """A kept `classifier` must get the pixels that it is used to. New heads can learn any."""
    usual = Framing() if classifier else USUAL_FRAMING
    if classifier:
        if not (classifier.framing or fit or crop_fraction):
            raise UsageError(
                f"--keep-head must resize pictures as you do for {classifier.name}, or its answers "
                "change. Give --fit squash|crop|pad, or --crop-fraction (0.875 resizes to 256 and "
                "crops 224), and --interpolation bilinear if it is not bicubic."
            )
        usual = classifier.framing or usual
        if fit or not usual.crop_fraction:
            usual = usual._replace(crop_fraction=1)
    is_as_usual = (classifier and classifier.framing) or not crop_fraction
    return Framing(
        fit or (usual.fit if is_as_usual else "crop"),
        crop_fraction or usual.crop_fraction,
        interpolation or usual.interpolation,
    )


def at_one_size(
    recipes: Mapping[Backbone, Recipe], others: Sequence[Size] = ()
) -> dict[Backbone, Recipe]:
    """The host decodes an image once, to the largest size, and each lane shrinks it to its own."""
    height, width = np.max(
        [*others, *(recipe.size for recipe in recipes.values())], axis=0
    ).tolist()
    return {each: replace(recipe, height=height, width=width) for each, recipe in recipes.items()}


def _check_values(
    means: tuple[float, ...], stds: tuple[float, ...], dtype: np.dtype[np.generic]
) -> None:
    if not np.isfinite([means, stds]).all() or min(stds) <= 0:
        raise UsageError("--mean and --std must be finite, and --std positive.")
    if max(stds) < 1:
        raise UsageError(
            "--mean and --std are for pixels in 0..255, and these look like values for 0..1. "
            "Multiply them by 255."
        )
    if dtype == np.uint8 and (set(means), set(stds)) != ({0}, {1}):
        raise UsageError(
            "The backbone takes uint8 pixels, which cannot hold normalised values. "
            "Give --preprocess none."
        )
