"""Score a model on labelled images. It needs nothing beyond the runtime."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.data.datasets import Dataset, read_dataset
from offramp.errors import DataError, ImageError, ModelError
from offramp.format.folder import CALIBRATION
from offramp.format.metadata import Floor, StageInfo
from offramp.images.decoding import decode_all
from offramp.model import Model, load_for_one_job
from offramp.progress import track
from offramp_calibrate.evidence import UNKNOWN, Floats, Integers, Outcomes, alarms, shares
from offramp_calibrate.record import Record
from offramp_calibrate.samples import Picture, class_numbers, pixels_of
from offramp_calibrate.sketches import are_among

log = logging.getLogger(__name__)

_BINS, _Z = 10, 1.96


@dataclass(frozen=True)
class Evaluation:
    """Parallel arrays over the images of the model's classes that could be read."""

    model: Model
    pictures: list[Picture]
    labels: Integers
    answers: Integers  # UNKNOWN where it was rejected
    leaves: Integers  # the exit, from 0
    probabilities: Floats
    unreadable: int
    seen_in_training: int
    strangers: Sequence[bool] = ()  # for each image of another class, whether it was rejected

    def summary(self) -> dict[str, Any]:
        right, answered = self.answers == self.labels, self.answers != UNKNOWN
        at_exit = [answered & (self.leaves == index) for index in range(len(self.model.stages))]

        def error(rows: NDArray[np.bool_]) -> float | None:
            return calibration_error(self.probabilities[rows], right[rows]) if rows.any() else None

        return {
            "images": len(right),
            "accuracy": float(right.mean()),
            "macro_accuracy": macro_accuracy(self.labels, self.answers),
            "classes": dict(zip(self.model.classes, self._by_class(), strict=True)),
            "confusion": self._confusion().tolist(),
            "floors": [self._of_floor(floor) for floor in self.model.stages[0].floors],
            "exit_shares": shares(self.leaves, len(at_exit)).tolist(),
            "exit_accuracies": [float(right[at].mean()) if at.any() else None for at in at_exit],
            "calibration_error": error(answered),
            "exit_calibration_errors": [error(at) for at in at_exit],
            "rejected": float(np.mean(~answered)),
            "strangers": len(self.strangers),
            "strangers_rejected": float(np.mean(self.strangers)) if self.strangers else None,
            "unreadable": self.unreadable,
            "seen_in_training": self.seen_in_training,
        }

    def _confusion(self) -> Integers:
        """Labels × answers. A rejected image is in no column."""
        count, answered = len(self.model.classes), self.answers != UNKNOWN
        cells = (count * self.labels + self.answers)[answered]
        return np.bincount(cells, minlength=count**2).reshape(count, count)

    def _by_class(self) -> Iterator[dict[str, Any]]:
        confusion = self._confusion()
        sizes = np.bincount(self.labels, minlength=len(confusion))
        counts = (each.tolist() for each in (sizes, confusion.diagonal(), confusion.sum(axis=0)))
        for images, right, given in zip(*counts, strict=True):
            precision = right / given if given else None
            yield {"images": images, **recall_figures(right, images), "precision": precision}

    def _of_floor(self, floor: Floor) -> dict[str, Any]:
        members = class_numbers(floor.classes, self.model.classes)
        caught, false = alarms(members, self.labels, self.answers)
        return {
            "classes": list(floor.classes),
            "floor": floor.recall,
            **recall_figures(int(caught.sum()), len(caught)),
            "false_alarms": float(false.mean()) if len(false) else None,
        }


def recall_figures(right: int, images: int) -> dict[str, float | None]:
    """With Wilson's 95% interval."""
    if not images:
        return dict.fromkeys(["recall", "recall_low", "recall_high"])
    middle = (right + _Z**2 / 2) / (images + _Z**2)
    reach = _Z * math.sqrt(right * (images - right) / images + _Z**2 / 4) / (images + _Z**2)
    low, high = (middle - reach) * (right > 0), 1 if right == images else middle + reach
    return {"recall": right / images, "recall_low": low, "recall_high": high}


def evaluate_data(
    model: Model | str | os.PathLike[str], data: str | os.PathLike[str],
    include: Sequence[str] = (), **device: Any,
) -> Evaluation:  # fmt: skip
    opened = model if isinstance(model, Model) else load_for_one_job(model, **device)
    return evaluate(opened, read_dataset(data, "evaluate", include, opened.classes))


def evaluate(model: Model, dataset: Dataset) -> Evaluation:
    """A model that rejects may also be given images of classes that it does not know."""
    others = set(dataset.labels) - set(model.classes) if model.stages[0].rejects else set()
    labels = class_numbers([None if x in others else x for x in dataset.labels], model.classes)
    if (labels == UNKNOWN).all():
        raise DataError(
            "The model knows none of these labels. `offramp inspect` lists its classes."
        )
    rows, pictures = [], []

    def readable() -> Iterator[NDArray[np.uint8]]:
        ahead = 2 * model.device.batch_size
        decoded = decode_all(dataset.paths, model.recipe, model.device.threads, ahead)
        for row, pixels in enumerate(track(decoded, "Evaluating", len(labels))):
            if isinstance(pixels, ImageError):
                log.warning("Skipped %s: %s", dataset.paths[row], pixels)
            else:
                rows.append(row)
                pictures.append(Picture.of(dataset.paths[row], pixels))
                yield pixels

    predictions = list(model.predict_decoded(readable()))
    known = labels[rows] != UNKNOWN
    if not known.any():
        raise DataError("None of the images could be read.")
    if seen := _count_seen(model, pictures):
        log.warning(
            "The heads were fitted on %d of these images, or on near-duplicates of them, which "
            "flatters the result.",
            seen,
        )
    answers = class_numbers([prediction.label for prediction in predictions], model.classes)
    return Evaluation(
        model,
        list(compress(pictures, known)),
        labels[rows][known],
        answers[known],
        np.array([prediction.exit for prediction in predictions])[known] - 1,
        np.array([prediction.probability or 0 for prediction in predictions])[known],
        unreadable=len(labels) - len(rows),
        seen_in_training=seen,
        strangers=(answers[~known] == UNKNOWN).tolist(),
    )


def score_every_exit(model: Model, pictures: Sequence[Picture], kept: int) -> list[Outcomes]:
    """What each exit makes of every picture, with none leaving early."""
    pixels = track(pixels_of(pictures, model.recipe, model.device), "Scoring", len(pictures))
    by_batch = [
        [Outcomes.of(output.scores, output.confidence, kept) for output in model.every_stage(batch)]
        for batch in batched(pixels, model.device.batch_size)
    ]
    return [Outcomes.join(parts) for parts in zip(*by_batch, strict=True)]


def as_they_lean(exits: Sequence[Outcomes], stages: Sequence[StageInfo]) -> list[Outcomes]:
    """Those that decide, in a model with floors on recall."""
    return [
        Outcomes.of(exit.all_scores(len(x.classes)) + np.array(x.leans), "margin")
        if x.leans
        else exit
        for exit, x in zip(exits, stages, strict=True)
    ]


def class_accuracies(labels: Integers, answers: Integers) -> dict[int, float]:
    """The recall of each class that has images."""
    return {
        int(each): float(np.mean(answers[labels == each] == each)) for each in np.unique(labels)
    }


def macro_accuracy(labels: Integers, answers: Integers) -> float:
    return float(np.mean(list(class_accuracies(labels, answers).values())))


def calibration_error(probabilities: Floats, right: NDArray[np.bool_]) -> float:
    """The mean gap between probability and accuracy, over ten equal ranges of probability."""
    bins = np.minimum(probabilities * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, probabilities - right)).sum() / len(right))


def _count_seen(model: Model, pictures: Sequence[Picture]) -> int:
    try:
        record = Record.load(model.folder, model.stages[0])
    except ModelError:
        log.info(
            "Without its %s, the model cannot tell which images it was fitted on.", CALIBRATION
        )
        return 0
    same = np.isin([picture.hash for picture in pictures], record.hashes[record.fitted])
    alike = are_among(record.sketches_of(pictures), record.sketches[record.fitted])
    return int(np.count_nonzero(same | alike))
