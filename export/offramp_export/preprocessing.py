"""Settle how pictures become the backbone's input."""

from collections.abc import Sequence
from typing import Any

from offramp.errors import UsageError
from offramp.images import Fit
from offramp.metadata import Recipe
from offramp_export.backbones import Backbone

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
    fit: Fit = "squash",
) -> Recipe:
    """`mean` and `std` are for pixels in 0..255, in the order of the network's channels."""
    if (mean is None) != (std is None) or (preset and mean is not None):
        raise UsageError("Give either --preprocess, or both --mean and --std.")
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
    if not {len(chosen["mean"]), len(chosen["std"])} <= {1, channels} or min(chosen["std"]) <= 0:
        raise UsageError(
            f"The backbone takes {channels} channel(s): --mean and --std need one value, or one "
            "for each channel, and --std must be positive."
        )
    colours = channel_order or ("bgr" if chosen.get("bgr") else "rgb")
    means, stds = (
        tuple(map(float, chosen[key])) * (channels // len(chosen[key])) for key in ("mean", "std")
    )
    return Recipe(*backbone.size, means, stds, "grey" if channels == 1 else colours, fit)
