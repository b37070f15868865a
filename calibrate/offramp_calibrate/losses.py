"""How much accuracy a cascade loses against the reference, and how sure the images are of it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc, gammaincinv

from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Mask, route
from offramp_calibrate.schedule import change_chances

_UNEVEN = 0.01  # the p-value below which some classes are taken to be rarer than others


class Loss(NamedTuple):
    """Each is for the worse of overall and macro accuracy."""

    estimate: float
    bound: float  # the true loss is above it with a chance of at most the evidence's risk


class Tally(NamedTuple):
    """A weighted count of rare events. Its fields may be arrays, for many counts at once."""

    total: Floats | float
    variance: Floats | float

    @classmethod
    def of(cls, weights: Floats) -> Tally:
        return cls(float(weights.sum()), float(weights @ weights))

    def quantile(self, level: float) -> Floats:
        """Of the gamma distribution with this mean and variance."""
        total, variance = np.maximum(self.total, 1e-30), np.maximum(self.variance, 1e-60)
        return np.asarray(variance / total * gammaincinv(total**2 / variance, level))


def upper_bound(harms: Tally, corrections: Tally, unseen: float, risk: float) -> Floats:
    """A confidence bound on harms less corrections.

    The harms get one more, of weight `unseen`, since seeing none proves little. With equal weights
    the two gamma quantiles are then the exact Poisson limits of the counts. Their distances from
    the counts are independent errors, so they add in quadrature.
    """
    most = Tally(harms.total + unseen, harms.variance + unseen**2).quantile(1 - risk)
    error = np.hypot(most - harms.total, corrections.total - corrections.quantile(risk))
    return np.asarray(harms.total - corrections.total + error)


def images_needed(alpha: float, risk: float) -> int:
    """The fewest images that can bound a loss by alpha, which they do if they show no harm."""
    return math.ceil(-math.log(risk) / alpha)


def are_enough(images: float, alpha: float, risk: float) -> bool:
    return images + 1e-6 >= images_needed(alpha, risk)


def unseen_weight(weights: ArrayLike, counts: ArrayLike = 1) -> float:
    """What a harm that the images did not show should weigh, given so many of each weight.

    It is the weight that makes a Poisson count as skewed as the weighted sum is. That is nearly
    the largest if a rare class decides the sum, and the usual one among a hundred classes.
    """
    spread = np.multiply(counts, np.square(weights))
    return float(np.sum(spread * weights) / spread.sum())


class _Accuracy(NamedTuple):
    weights: Floats  # of each image
    unseen: float


class LossMeter:
    """Measures thresholds on some rows of the evidence, or on all.

    Unless it `forgives`, every answer that differs from the reference's counts as a harm.
    """

    def __init__(
        self, evidence: Evidence, rows: Mask | None = None, forgives: bool = True,
        risk: float | None = None,
    ) -> None:  # fmt: skip
        self.risk = risk or evidence.risk
        self._evidence, self._forgiving = evidence, evidence.forgiving & forgives
        self._labelled, last = evidence.labels != UNKNOWN, evidence.exits[-1].answers
        self.rows = np.ones(len(last), bool) if rows is None else rows
        # Images added after the export never met the reference. They are compared with the last
        # exit, and are charged with what that lost on the images that did meet it.
        asked = evidence.reference != UNKNOWN
        self.baseline = np.where(asked, evidence.reference, last)
        self._accuracies = self._accuracies_over(self.rows)
        unasked = float(np.mean(~asked[self.rows]))
        scale = 0 if evidence.last_is_reference else self._change_ratio(asked) if unasked else 1
        self._last_exit = [
            (scale * unasked * self._losses(last, weights), scale * unseen)
            for weights, unseen in self._accuracies_over(asked)
        ]

    @property
    def distinct(self) -> int:
        """The number of images, with each group counted once."""
        return len(np.unique(self._evidence.groups[self.rows]))

    @property
    def worth(self) -> float:
        """The effective sample size: so many distinct images in even classes would tell as much."""
        return 1 / max(accuracy.unseen for accuracy in self._accuracies)

    def loss(self, thresholds: Sequence[float]) -> Loss:
        """With these thresholds at the early exits."""
        answers = route(self._evidence.exits, thresholds)[1]
        return self._loss(answers, any(threshold < math.inf for threshold in thresholds))

    def last_exit_loss(self) -> Loss:
        return self._loss(self._evidence.exits[-1].answers, 0)

    def best_bound(self, growth: float = 1) -> float:
        """The bound with early exits that do no harm, on `growth` times as many images."""
        return self._loss(self._evidence.exits[-1].answers, 1 / growth).bound

    def class_sizes(self, rows: Mask) -> Floats:
        """Distinct images of each class. The reference guesses an unlabelled image's class.

        It may well overrate a rare class, so none gets more than its share of the labels.
        """
        votes, classes = self.votes(rows), self._classes
        labelled = self._labelled & rows if self._labelled[rows].any() else self._labelled
        sizes, known = np.bincount(classes, votes), np.bincount(classes, self.votes(labelled))
        by_labels = known * votes.sum() / (known.sum() or 1)
        return np.where(known > 0, np.minimum(sizes, by_labels), sizes)

    def votes(self, rows: Mask) -> Floats:
        """Each group has one vote, which its images share."""
        groups = self._evidence.groups
        return np.asarray(rows / np.bincount(groups, rows).clip(1)[groups])

    @property
    def _classes(self) -> Integers:
        return np.where(self._labelled, self._evidence.labels, self.baseline)

    def _change_ratio(self, asked: Mask) -> float:
        """By its margins, how much more often the last exit departs from the reference by now."""
        last = self._evidence.exits[-1]
        margins = last.scores[:, 0] - last.scores[:, 1]
        chances = change_chances(margins, last.answers != self.baseline, np.flatnonzero(asked))
        return max(1, float(chances[self.rows].mean() / chances[asked].mean()))

    def _accuracies_over(self, rows: Mask) -> list[_Accuracy]:
        votes = self.votes(rows)
        overall = _Accuracy(votes / votes.sum(), 1 / float(votes.sum()))
        if self._evidence.mimics_classifier:  # its promise is about the share of changed answers
            return [overall]
        sizes = self.class_sizes(rows)
        weights = votes / (np.count_nonzero(sizes) * sizes.clip(1e-12)[self._classes])
        by_group = np.bincount(self._evidence.groups, weights)
        unseen = unseen_weight(by_group) if _are_uneven(sizes[sizes > 0]) else overall.unseen
        return [overall, _Accuracy(weights, unseen)]

    def _loss(self, answers: Integers, unseen_share: float) -> Loss:
        tallies, risk = self._tallies(answers, unseen_share), self.risk
        return Loss(
            max(float(harms.total - corrections.total) for harms, corrections, _ in tallies),
            max(float(upper_bound(*each, risk)) for each in tallies),
        )

    def _tallies(self, answers: Integers, unseen_share: float) -> list[tuple[Tally, Tally, float]]:
        """For each accuracy: the groups that lose, those that gain, and the unseen weight."""
        tallies = []
        for accuracy, (own, own_unseen) in zip(self._accuracies, self._last_exit, strict=True):
            losses = own + self._losses(answers, accuracy.weights)
            net = np.asarray(np.bincount(self._evidence.groups, losses), float)
            unseen = max(unseen_share * accuracy.unseen, own_unseen)
            tallies.append((Tally.of(net[net > 0]), Tally.of(-net[net < 0]), unseen))
        return tallies

    def _losses(self, answers: Integers, weights: Floats) -> Floats:
        """Each image's part of the loss: a changed answer costs 1, less what its label forgives.

        A label forgives 1 if the reference was wrong, and 2 if the cascade is also right. The
        labelled images forgive on behalf of the unlabelled ones too, but for no more changed
        answers than those have: they may be easier images.
        """
        labels, changed = self._evidence.labels, weights * (answers != self.baseline)
        if not changed[self._forgiving].any():
            return np.asarray(changed)
        forgiven = self._forgiving * (1.0 * (self.baseline != labels) + (answers == labels))
        scale_up = min(each.sum() / each[self._forgiving].sum() for each in (weights, changed))
        return np.asarray(changed * (1 - scale_up * forgiven))


def _are_uneven(sizes: Floats) -> bool:
    """Pearson's test of whether classes differ in size by more than a random draw's would."""
    chi_square = np.sum((sizes - sizes.mean()) ** 2) / sizes.mean()
    return bool(chdtrc(len(sizes) - 1, chi_square) < _UNEVEN)
