"""The default rule: spend alpha on harms, by the Benjamini-Hochberg schedule, and check the sum."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaincinv

from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Outcomes, route

_CONFIDENCE, _Z = 0.95, 1.645  # one-sided, for 19 exports in 20
_BUDGET_STEPS = (1, 0.85, 0.7, 0.55, 0.4, 0.25)
_IMBALANCE = 0.75  # below this ratio of effective images, macro to overall, some class is rare


class Weighting(NamedTuple):
    weights: Floats  # of each image in an accuracy; they sum to 1
    images: float  # how many equally weighted, independent images that is worth


def weightings(
    truth: Integers, groups: Integers, counted: NDArray[np.bool_], by_class: bool
) -> list[Weighting]:
    """For overall accuracy and, if `by_class`, for macro accuracy, over the counted images."""
    votes = counted / np.bincount(groups, counted).clip(1)[groups]
    classes = truth.clip(0)
    options = [votes, votes / np.bincount(classes, votes).clip(1e-12)[classes]]
    normalised = (weights / weights.sum() for weights in options[: 1 + by_class])
    return [Weighting(each, 1 / np.sum(np.bincount(groups, each) ** 2)) for each in normalised]


class Promise:
    """What early exits may cost in front of the last exit of `evidence`.

    An unlabelled image is taken to be what the last exit says, so its harms are disagreements.
    """

    def __init__(self, evidence: Evidence, count_disagreements: bool = False) -> None:
        last, labels = evidence.exits[-1], evidence.labels
        self._last, self._groups = last, evidence.groups
        self._by_class = not evidence.mimics_classifier
        self._truth = np.where(labels == UNKNOWN, last.answers, labels)
        self._last_right = last.answers == self._truth
        everyone = np.ones(len(labels), bool)
        self._views = weightings(self._truth, self._groups, everyone, self._by_class)
        self.images = min(view.images for view in self._views)
        # A rare class shows too few harms to go by, but disagreements are seen on every image.
        rare = self.images < _IMBALANCE * self._views[0].images
        self._can_harm = everyone if rare or count_disagreements else self._last_right
        self._own_losses = self._last_exit_losses(evidence)

    @property
    def own_loss(self) -> float:
        """What the last exit alone loses against the reference, in the worse accuracy."""
        return max(float(losses.sum()) for losses, _ in self._own_losses)

    def thresholds(self, early: Sequence[Outcomes], alpha: float) -> list[float]:
        """Spend what the last exit leaves of alpha, or less if the whole would not be safe."""
        for step in _BUDGET_STEPS:
            thresholds = self._spend(early, step * (alpha - max(0, self.own_loss)))
            if self.loss(early, thresholds)[1] <= alpha:
                return thresholds
        return [math.inf] * len(early)

    def loss(self, early: Sequence[Outcomes], thresholds: Sequence[float]) -> tuple[float, float]:
        """The estimated loss against the reference, and an upper confidence bound on it."""
        answers = route([*early, self._last], thresholds)[1]
        lost = self._last_right.astype(np.int8) - (answers == self._truth)
        opened = sum(threshold < math.inf for threshold in thresholds)
        estimates = [
            self._estimate(own + view.weights * lost, max(unseen, (opened > 0) / view.images))
            for view, (own, unseen) in zip(self._views, self._own_losses, strict=True)
        ]
        mean, bound = (max(each) for each in zip(*estimates, strict=True))
        if self._by_class or opened < 2:
            return mean, bound
        # Against a classifier nothing is ever corrected, so changes are a Poisson count, and each
        # threshold stops just short of one more.
        changes = mean * self.images + opened
        return mean, float(gammaincinv(changes, _CONFIDENCE)) / self.images

    def is_broken(
        self, early: Sequence[Outcomes], thresholds: Sequence[float], alpha: float
    ) -> bool:
        """Whether the loss is above alpha by more than chance explains."""
        estimate, bound = self.loss(early, thresholds)
        return estimate - (bound - estimate) > alpha

    def _spend(self, early: Sequence[Outcomes], alpha: float) -> list[float]:
        """Exit m of M takes the lowest threshold at which, overall and by class,

        (harms at exits 1..m + m) / (n + 1) ≤ alpha × m / M.
        """
        weights = np.array([view.weights for view in self._views])
        n = np.array([view.images for view in self._views])
        spent, here, thresholds = np.zeros(len(n)), np.ones(len(self._truth), bool), []
        for m, exit in enumerate(early, 1):
            allowed = (alpha * m / (len(early) + 1) * (n + 1) - m) / n - spent + 1e-9
            if allowed.min() < 0 or not here.any():
                thresholds.append(math.inf)
                continue
            harmed = here & self._can_harm & (exit.answers != self._last.answers)
            harms = exit.surest_first[harmed[exit.surest_first]]
            affordable = (weights[:, harms].cumsum(axis=1) <= allowed[:, np.newaxis]).all(axis=0)
            too_many = harms[~affordable]
            threshold = (
                exit.confidence[too_many[0]] if len(too_many) else exit.confidence[here].min()
            )
            leaving = exit.confidence > threshold
            spent += weights[:, harmed & leaving].sum(axis=1)
            here &= ~leaving
            thresholds.append(float(threshold))
        return thresholds

    def _last_exit_losses(self, evidence: Evidence) -> list[tuple[Floats, float]]:
        """For each accuracy: every image's part of the last exit's loss, and one image's weight.

        Labels give the net loss. Counting disagreements on unlabelled images too overstates it,
        but on more images, so whichever bound is tighter is used.
        """
        if evidence.last_is_reference:
            return [(np.zeros(len(self._truth)), 0)] * len(self._views)
        asked, labelled = evidence.reference != UNKNOWN, evidence.labels != UNKNOWN
        truth = np.where(labelled, evidence.labels, evidence.reference)
        lost = (evidence.reference == truth).astype(np.int8) - (self._last.answers == truth)
        options = [
            [
                (view.weights * lost, 1 / view.images)
                for view in weightings(truth, self._groups, counted, self._by_class)
            ]
            for counted in (asked & labelled, asked)
        ]
        return min(options, key=lambda views: max(self._estimate(*view)[1] for view in views))

    def _estimate(self, losses: Floats, unseen: float) -> tuple[float, float]:
        """The variance counts one more loss of weight `unseen`: seeing none proves little."""
        by_group = np.bincount(self._groups, losses)
        mean = float(by_group.sum())
        return mean, mean + _Z * math.sqrt(by_group @ by_group + unseen**2)


def images_needed(exits: int, alpha: float) -> int:
    """The fewest images with which the schedule can open any of so many exits."""
    return math.ceil(exits / alpha - 1 - 1e-9)
