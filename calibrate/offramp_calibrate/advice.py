"""What limits a model's promise or its speed, and what would help, in a plain sentence each."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import count

import numpy as np

from offramp_calibrate.evidence import Floats
from offramp_calibrate.losses import LossMeter, images_needed, unseen_weight
from offramp_calibrate.promise import Promise

_AMPLE = 10  # harms within alpha; with fewer images than that, most of alpha is a safety margin
_RARE = 0.75  # if the images are worth less than this share of their number, it is for a rare class
_SURELY_SEEN = 5  # a class with this many images expected is seldom absent by chance


def advise(
    promise: Promise, thresholds: Sequence[float], classes: Sequence[str], halves: bool = False
) -> str | None:
    """A method that `halves` its images tests on one half, and takes no unlabelled ones."""
    evidence = promise.evidence
    if promise.newest and evidence.last_is_reference and len(evidence.exits) == 1:
        return None  # it loses nothing on any images, and more of them would change nothing
    sentences = [
        _on_shortage(promise, thresholds, classes, halves),
        _on_absent_classes(promise, classes),
        _on_altered_copies(promise),
    ]
    return " ".join(filter(None, sentences)) or None


def _on_absent_classes(promise: Promise, classes: Sequence[str]) -> str | None:
    newest, everything = promise.newest, promise.everything
    if not newest or promise.lacks_new_images or promise.evidence.mimics_classifier:
        return None
    sizes = everything.class_sizes(everything.rows)
    expected = sizes * newest.distinct / everything.distinct
    absent = np.flatnonzero((newest.class_sizes(newest.rows) == 0) & (expected > _SURELY_SEEN))
    if not len(absent):
        return None
    others = f", nor of {len(absent) - 1} more" if len(absent) > 1 else ""
    return (
        f"The new images have none of the class {classes[absent[0]]!r}{others}, so a change in "
        "those would go unseen: calibrate on images of every class."
    )


def _on_altered_copies(promise: Promise) -> str | None:
    if not np.any(promise.evidence.altered & promise.meter.rows):
        return None
    return (
        "Many of the images are turned, mirrored or otherwise altered copies of each other, so "
        "they cannot tell what is lost on unaltered photos: run `offramp calibrate --data` on "
        f"{images_needed(promise.alpha, promise.evidence.risk):,} or more of those."
    )


def _on_shortage(
    promise: Promise, thresholds: Sequence[float], classes: Sequence[str], halves: bool
) -> str | None:
    alpha, meter = promise.alpha, promise.newest or promise.everything
    if not promise.is_within_reach:
        return (
            f"The last exit alone may lose {100 * promise.last_exit_loss().bound:.2f} points, "
            "which is more than alpha and more than thresholds can mend: export again, on images "
            "like those that the model will see."
        )
    if meter.best_bound() <= alpha < promise.everything.best_bound():
        meter = promise.everything
    is_new = meter is promise.newest
    few_and_more = partial(_few_and_more, meter, classes, is_new, halves and not promise.newest)
    # A calibration starts afresh once it has had enough images, so those must be given again.
    add = "calibrate on these same images and" if is_new else "add"
    if meter.best_bound() > alpha:
        # An uncertain last exit takes part of alpha, so more may be needed than the least.
        tries = max(images_needed(alpha, meter.risk), meter.worth + 1) * 1.25 ** np.arange(12)
        needed = next((x for x in tries if meter.best_bound(x / meter.worth) <= alpha), tries[0])
        few, more = few_and_more(needed)
        if promise.lacks_new_images:
            return (
                f"With only {few}, the promise cannot be shown for images like the new ones: "
                f"calibrate with {more}."
            )
        enough = math.ceil(1000 * meter.best_bound()) / 1000
        otherwise = f", or use --alpha {enough:g}" if enough < 1 else ""
        return (
            f"No image can leave early, since {few} are too few to show that alpha is kept: "
            f"{add} {more}{otherwise}."
        )
    estimate, bound = meter.loss(thresholds)
    could_go_lower = max(thresholds, default=0) > 0
    if could_go_lower and meter.worth < _AMPLE / alpha and bound - estimate > alpha / 2:
        few, more = few_and_more(_AMPLE / alpha)
        return (
            f"With only {few}, most of alpha is kept as a safety margin, which costs speed: "
            f"for a faster model, {add} {more}."
        )
    return None


def _few_and_more(
    meter: LossMeter, classes: Sequence[str], is_new: bool, halves: bool, worth: float
) -> tuple[str, str]:
    """What there is too little of, and how much more would make the images worth so many."""
    image = "new image" if is_new else "held-out image" if halves else "image"
    if meter.worth >= _RARE * meter.distinct:
        total = np.count_nonzero(meter.rows)
        related = f" (of {total:,}; related ones count once)" if total > meter.distinct else ""
        more = math.ceil(meter.distinct * (worth / meter.worth - 1) - 1e-6)
        few = f"{meter.distinct:,} {'distinct ' * bool(related)}{image}{'s' * (meter.distinct > 1)}"
        if halves:
            return few + related, f"about {2 * more:,} more labelled images"
        return few + related, f"about {more:,} more (they need no labels)"
    sizes = meter.class_sizes(meter.rows)
    rarest = int(np.where(sizes > 0, sizes, math.inf).argmin())
    least = _least_class_size(sizes[sizes > 0], worth)
    others = " and of every other" if np.count_nonzero((sizes > 0) & (sizes < least)) > 1 else ""
    return (
        f"the {sizes[rarest]:,.0f} distinct {image}s of {classes[rarest]!r}",
        f"enough images to have about {least * (1 + halves):,} of that class{others}",
    )


def _least_class_size(sizes: Floats, worth: float) -> int:
    """Macro accuracy gives each image of a class the weight 1 / (classes × its size)."""

    def worth_with(least: int) -> float:
        raised = sizes.clip(least)
        return 1 / unseen_weight(1 / (len(sizes) * raised), raised)

    return next(least for least in count(int(sizes.min()) + 1) if worth_with(least) >= worth)
