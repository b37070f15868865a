"""What the exits answered on images that their heads had not seen: all that a rule needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.predictions import softmax

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]
Mask = NDArray[np.bool_]

RISK = 0.05  # the promise may fail in one export of 20
UNKNOWN = -1  # a label that nobody gave, or an answer that was refused or not asked for
_KEPT_SCORES = 5


def _negative_entropy(scores: Floats) -> Floats:
    posteriors = softmax(scores, 1)
    return np.asarray(np.sum(posteriors * np.log(posteriors.clip(1e-30)), axis=1))


CONFIDENCES: dict[str, Callable[[Floats, Floats], Floats]] = {
    "margin": lambda scores, ranked: ranked[:, 0] - ranked[:, 1],
    "top": lambda scores, ranked: ranked[:, 0].copy(),
    "posterior": lambda scores, ranked: softmax(scores, 1).max(axis=1),
    "entropy": lambda scores, ranked: _negative_entropy(scores),
}
"""Confidence measures, of each image's scores and of its best few in falling order."""


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One exit's results. Only the best few scores are kept, so 1,000 classes stay small."""

    classes: Integers  # images × few, best first
    scores: Floats  # of those classes
    others: Floats  # the mean score of the remaining classes
    confidence: Floats

    @classmethod
    def of(cls, scores: Floats, confidence: str | Floats, kept: int | None = None) -> Outcomes:
        """`confidence` is a measure's name, or its values. Ties go to the first class."""
        order = _best_classes(scores, min(kept or _KEPT_SCORES, scores.shape[1]))
        ranked = np.take_along_axis(scores, order, axis=1).astype(np.float32)
        remaining = scores.shape[1] - order.shape[1]
        others = (np.einsum("ij->i", scores) - np.einsum("ij->i", ranked)) / max(1, remaining)
        if isinstance(confidence, str):
            confidence = CONFIDENCES[confidence](scores, ranked)
        return cls(order, ranked, others, confidence)

    @classmethod
    def certain(cls, answers: Integers) -> Outcomes:
        """Those of an exit that gives these answers, and no scores to speak of."""
        ones = np.ones(len(answers))
        return cls(answers[:, np.newaxis], ones[:, np.newaxis], 0 * ones, ones)

    @cached_property
    def answers(self) -> Integers:
        return self.classes[:, 0].copy()

    @cached_property
    def surest_first(self) -> Integers:
        return np.argsort(-self.confidence, kind="stable")

    def all_scores(self, class_count: int) -> Floats:
        """Images × classes, with those that were not kept at their mean."""
        scores = np.repeat(self.others.astype(np.float32)[:, np.newaxis], class_count, axis=1)
        np.put_along_axis(scores, self.classes, self.scores, axis=1)
        return scores

    def take(self, rows: Mask) -> Outcomes:
        return Outcomes(*(array[rows] for array in self._arrays()))

    @classmethod
    def join(cls, parts: Sequence[Outcomes]) -> Outcomes:
        return cls(*map(np.concatenate, zip(*(part._arrays() for part in parts), strict=True)))

    def _arrays(self) -> list[NDArray[Any]]:
        return [getattr(self, field.name) for field in fields(self)]


@dataclass(frozen=True)
class Evidence:
    labels: Integers  # UNKNOWN for unlabelled images
    groups: Integers  # near-duplicates share one, and count as one image
    reference: Integers  # its answers
    exits: Sequence[Outcomes]
    last_is_reference: bool
    mimics_classifier: bool = False  # the labels are the last exit's answers, as with --keep-head
    risk: float = RISK  # less if the plan shared it with another that was tested
    newest: Mask | None = None  # the images of the latest calibration on new data
    previous: Mask | None = None  # the last such images before them that were enough for a bound
    rounds: Integers | None = None  # the calibration that added each image; 0 for the export
    altered: Mask | bool = False  # which images are copies that were altered for training
    guards: Sequence[Callable[[Integers], bool]] = ()  # what else a cascade's answers must pass

    @property
    def forgiving(self) -> Mask:
        """The images whose labels may show that a changed answer did no harm.

        The reference errs far more on altered copies than on real photos, so theirs may not.
        """
        return np.asarray((self.labels != UNKNOWN) & ~np.asarray(self.altered))

    @property
    def added_in(self) -> Integers:
        return 1 * (self.reference == UNKNOWN) if self.rounds is None else self.rounds

    def latest(self) -> Iterator[Mask]:
        """The images of the last calibration, then those of the last two, and so on."""
        return (self.added_in >= number for number in range(self.added_in.max(), 0, -1))

    @property
    def reference_accuracy(self) -> float:
        """On the export's labelled images."""
        known = (self.labels != UNKNOWN) & (self.reference != UNKNOWN)
        return float(np.mean((self.reference == self.labels)[known]))

    @classmethod
    def of_reference(
        cls, labels: Integers, groups: Integers, scores: Floats, mimics_classifier: bool = False
    ) -> Evidence:
        """Some images, with the reference as their only exit."""
        outcomes = Outcomes.of(scores, "margin")
        return cls(labels, groups, outcomes.answers, [outcomes], True, mimics_classifier)


def route(exits: Sequence[Outcomes], thresholds: Sequence[float]) -> tuple[Integers, Integers]:
    """Where each image leaves, from 0, and its answer. With a threshold, the last exit rejects."""
    answers = exits[-1].answers
    if len(thresholds) == len(exits):
        answers = np.where(exits[-1].confidence > thresholds[-1], answers, UNKNOWN)
    leaves = np.full(len(answers), len(exits) - 1)
    for index in reversed(range(len(exits) - 1)):
        passes = exits[index].confidence > thresholds[index]
        leaves = np.where(passes, index, leaves)
        answers = np.where(passes, exits[index].answers, answers)
    return leaves, answers


def shares(leaves: Integers, exits: int) -> Floats:
    return np.bincount(leaves, minlength=exits) / len(leaves)


def alarms(members: Integers, labels: Integers, answers: Integers) -> tuple[Mask, Mask]:
    """Which images got one of those labels: of those classes' own, and of the other classes'."""
    own, flagged = np.isin(labels, members), np.isin(answers, members)
    return flagged[own], flagged[~own & (labels != UNKNOWN)]


def _best_classes(scores: Floats, count: int) -> Integers:
    """Images × `count`, best first."""
    rest = scores.astype(np.float32)
    if count > _KEPT_SCORES:
        return np.argsort(-rest, axis=1, kind="stable")[:, :count].astype(np.int32)
    rows, order = np.arange(len(scores)), np.empty((len(scores), count), np.int32)
    for place in range(count):  # for a few, far quicker than a sort
        order[:, place] = rest.argmax(axis=1)
        rest[rows, order[:, place]] = -np.inf
    return order
