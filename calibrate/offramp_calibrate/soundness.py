"""Signs that the data is not what its user thinks, or that a model of it is of no use."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from offramp.errors import DataError, name_some
from offramp_calibrate.evaluation import class_accuracies
from offramp_calibrate.evidence import UNKNOWN, Integers
from offramp_calibrate.samples import Picture

log = logging.getLogger(__name__)

_LISTED_CLASSES = 120
_WORD = "(masks?|seg|segmentation|gt|labels?|trimap|anno(tation)?)"
_MASK_WORD = re.compile(rf"^{_WORD}[ _.-]|[ _.-]{_WORD}([ _.-]?\d\d?)?$", re.IGNORECASE)
_SURE_WORD = re.compile(r"(^|[ _.-])(masks?|trimap)($|[ _.\d-])", re.IGNORECASE)
_MANY_MASKS, _MIXED_SHARE = 0.05, 0.25
_NEAR_CHANCE, _AT_CHANCE = 0.12, 0.06  # above the accuracy of a guess
_HARDLY_EVER, _FEWEST_JUDGED = 0.2, 5
_WHAT_TO_TRY = (
    "Check that the labels belong to the images, that the images look right at the input size, and "
    "--preprocess. Then try more images, a stronger backbone or a larger --input-size."
)


def check_classes(labels: Sequence[str]) -> None:
    """Raise DataError unless there are two classes or more, each with two images or more."""
    counts = Counter(labels)
    if len(counts) < 2:
        found = f"only one class, {labels[0]!r}" if counts else "no readable images"
        raise DataError(f"The data has {found}. At least two classes are needed.")
    spellings = defaultdict(list)
    for name in sorted(counts):
        plain = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.strip())
        spellings[plain.casefold() if len(plain) > 2 else plain].append(name)  # Co is not CO
    if same := next((names for names in spellings.values() if names[1:]), None):
        raise DataError(
            f"{name_some(same)} are one name in different spellings. Merge these classes, "
            "or give them names that differ by more than case and spaces."
        )
    if lonely := sorted(label for label, count in counts.items() if count == 1):
        raise DataError(
            f"Only one image is labelled {name_some(lonely)}. Add images, or remove the class."
        )


def class_counts(labels: Sequence[str]) -> str:
    """The largest first. Of very many, those in the middle are left out."""
    counts = sorted(Counter(labels).items(), key=lambda each: (-each[1], each[0]))
    parts = [f"{name} {count}" for name, count in counts]
    if len(parts) > _LISTED_CLASSES:
        parts[10:-10] = ["…"]
    return ", ".join(parts)


def check_for_masks(pictures: Sequence[Picture]) -> None:
    """A segmentation mask has its photo's name, and either says what it is or has a few tones."""
    namesakes = defaultdict(list)
    for picture in pictures:
        namesakes[picture.label, _MASK_WORD.sub("", picture.path.stem)].append(picture)
    pairs = []
    for group in namesakes.values():
        masks = [x.path for x in group if x.is_flat or _SURE_WORD.search(x.path.stem)]
        # Many of one name are the first frames of many clips, or the like.
        if masks and len(masks) < len(group) <= 4:
            photo = next(x.path for x in group if x.path not in masks)
            pairs += [(mask, photo) for mask in masks]
    flat = sum(picture.is_flat for picture in pictures) / max(1, len(pictures))
    remedy = "Choose the photos with --include, as in '*.jpg', 'images/*' or '!*_mask*'."
    if pairs:
        mask, photo = pairs[0]
        finding = f"{len(pairs)} images look like masks of others, as {mask} is of {photo}."
        if len(pairs) > max(2, _MANY_MASKS * len(pictures)):
            raise DataError(f"{finding} {remedy}")
        log.warning("%s %s", finding, remedy)
    elif _MIXED_SHARE < flat < 1 - _MIXED_SHARE:
        example = next(picture.path for picture in pictures if picture.is_flat)
        log.warning(
            "%.0f%% of the images have only a few tones, as %s has. They may be masks. %s",
            *(100 * flat, example, remedy),
        )


def check_answers(labels: Integers, answers: Integers, classes: Sequence[str]) -> None:
    """Warn of a model that is nearly useless, and refuse one that is surely a guess."""
    labels, answers = labels[labels != UNKNOWN], answers[labels != UNKNOWN]
    present, sizes = np.unique(labels, return_counts=True)
    recalls = np.array(list(class_accuracies(labels, answers).values()))
    accuracy, chance = recalls.mean(), 1 / len(present)
    error = math.sqrt(chance * (1 - chance) * np.sum(1 / sizes)) / len(present)  # of a guess
    if accuracy < chance + max(_NEAR_CHANCE, min(2 * error, 2 * _NEAR_CHANCE)):
        finding = (
            f"The model's macro accuracy is {accuracy:.1%}, near the {chance:.1%} of guessing by "
            f"chance. {_WHAT_TO_TRY}"
        )
        if accuracy + 2 * error < chance + min(_AT_CHANCE, chance):
            raise DataError(f"{finding} Nothing was saved.")
        log.warning("%s", finding)
        return
    hopeless = np.flatnonzero((recalls <= _HARDLY_EVER) & (sizes >= _FEWEST_JUDGED))
    for index in sorted(hopeless, key=recalls.__getitem__)[:3]:
        own = answers[labels == present[index]]
        rival = int(np.bincount(own[own != present[index]]).argmax())
        log.warning(
            "The class %r is almost never right (%.0f%% of %d images), and is mostly taken for %r. "
            "Check the labels of both, add images of it, or merge the two.",
            *(classes[present[index]], 100 * recalls[index], sizes[index], classes[rival]),
        )
    if len(hopeless) > 3:
        log.warning("So are %d more. `offramp evaluate --report` lists them.", len(hopeless) - 3)
