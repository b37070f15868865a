"""Whether a model behaves on some images as it did at its calibration. No label is needed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from offramp.cascade import stages_to_run
from offramp.format.metadata import Spread, StageInfo, Usual
from offramp.model import Model
from offramp.predictions import leaned

LOOKS = ("brightness", "contrast", "sharpness")
MEASURES = ("confidence", *LOOKS)

_FALSE_ALARMS = 0.01  # of the audits of unchanged images; it is shared among the comparisons
_COMPARISONS = len(MEASURES) + 3
_LEAST_SHIFT = 0.1  # among thousands of images, even one that matters to nobody is significant
_QUANTILES = np.linspace(0.025, 0.975, 39)


class Sighting(NamedTuple):
    """What every stage made of one image."""

    exit: int  # from 0, where it would have left
    is_changed: bool  # whether its answer there is not the last exit's
    label: int  # the last exit's, as is the confidence
    confidence: float
    looks: tuple[float, ...]


def looks_of(pixels: NDArray[np.uint8]) -> tuple[float, ...]:
    """A camera's faults show here, even where they leave a model as sure as ever."""
    green = pixels[..., 1].astype(np.float32)
    contrast, edges = float(green.std()), np.abs(np.diff(green[::4])).mean()
    edges += np.abs(np.diff(green[:, ::4], axis=0)).mean()
    return float(green.mean()), contrast, float(edges / (contrast + 1))


def sight(model: Model, images: Sequence[NDArray[np.uint8]]) -> Iterator[Sighting]:
    """Take a batch of decoded images through every stage."""
    outputs = zip(model.every_stage(images), model.stages, strict=True)
    decided = [leaned(output.scores, output.confidence, stage.leans) for output, stage in outputs]
    *early, (last, _, _) = stages_to_run(model.stages)
    for row, image in enumerate(images):
        exit = next((index for index, _, bar in early if decided[index][1][row] > bar), last)
        label, final = (int(decided[index][0][row].argmax()) for index in (exit, last))
        yield Sighting(exit, label != final, final, float(decided[last][1][row]), looks_of(image))


def spread_of(values: ArrayLike, images: int) -> Spread:
    """They are worth so many independent `images`."""
    ordered = np.sort(values)
    steps = np.unique(np.quantile(ordered, _QUANTILES))
    shares = np.searchsorted(ordered, steps, "right") / len(ordered)
    return Spread(images, tuple(steps.tolist()), tuple(shares.tolist()))


def audit(stage: StageInfo, usual: Usual, sightings: Sequence[Sighting]) -> dict[str, Any]:
    """What `offramp audit --json` prints. `stage` is any of the model's."""
    exits, changed, labels, confidences, looks = map(np.array, zip(*sightings, strict=True))
    count, share = len(sightings), float(changed.mean())
    # Each further changed answer may be a harm, so they may use up what is left of alpha.
    allowed = max(stage.alpha, usual.changed + stage.alpha - max(0, stage.estimated_loss))
    has_early_exits = any(usual.exits[:-1])
    is_over = _gap_in_errors(share, count, allowed, usual.images) > _errors_needed(1)
    is_under = not (has_early_exits or share) or _gap_in_errors(share, count, allowed) < -1.645
    measured = dict(zip(MEASURES, [confidences, *looks.T], strict=True))
    shifts = {
        "exit_shares": _mix_shift(exits, usual.exits, usual.images),
        "label_mix": _mix_shift(labels, usual.labels, usual.images),
        **{name: _spread_shift(measured[name], x) for name, x in usual.measures.items()},
    }
    return {
        "images": count,
        "changed": share,
        "changed_at_export": usual.changed,
        "within_alpha": False if is_over else True if is_under else None,
        "shifts": shifts,
        "alarm": is_over or any(shift["alarm"] for shift in shifts.values()),
    }


def _mix_shift(found: NDArray[Any], usual: Sequence[float], images: int) -> Mapping[str, Any]:
    """Its distance is the share of the images that would have to move."""
    shares = (np.bincount(found, minlength=len(usual)) / len(found)).tolist()
    gaps = [
        abs(_gap_in_errors(a, len(found), b, images)) for a, b in zip(shares, usual, strict=True)
    ]
    distance = float(np.abs(np.subtract(shares, usual)).sum() / 2)
    # A rare class that has doubled matters, though few images moved.
    has_moved = (
        gap > _errors_needed(2 * len(usual)) and (distance > _LEAST_SHIFT or not b / 2 < a < 2 * b)
        for gap, a, b in zip(gaps, shares, usual, strict=True)
    )
    return {"now": shares, "usual": list(usual), "distance": distance, "alarm": any(has_moved)}


def _spread_shift(found: NDArray[Any], usual: Spread) -> Mapping[str, Any]:
    """The Kolmogorov-Smirnov test, on the stored steps. It gives the medians too."""
    shares = np.searchsorted(np.sort(found), usual.values, "right") / len(found)
    distance = float(np.abs(shares - usual.shares).max())
    size = 1 / (1 / len(found) + 1 / usual.images)
    by_chance = math.sqrt(math.log(2 * _COMPARISONS / _FALSE_ALARMS) / (2 * size))
    medians = {"now": np.median(found), "usual": np.interp(0.5, usual.shares, usual.values)}
    alarm = distance > max(by_chance, _LEAST_SHIFT)
    return {**{x: float(y) for x, y in medians.items()}, "distance": distance, "alarm": alarm}


def _gap_in_errors(share: float, count: int, other: float, other_count: float = math.inf) -> float:
    """In standard errors. After Anscombe's transform, those hardly depend on the share."""

    def angle(share: float, count: float) -> float:
        return 2 * math.asin(math.sqrt((min(1, share) + 0.375 / count) / (1 + 0.75 / count)))

    return (angle(share, count) - angle(other, other_count)) / math.sqrt(
        1 / count + 1 / other_count
    )


def _errors_needed(tails: int) -> float:
    return -NormalDist().inv_cdf(_FALSE_ALARMS / _COMPARISONS / tails)
