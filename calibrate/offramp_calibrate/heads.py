"""Classifiers of pooled features, and their scores on images that they were not fitted on.

Heads get the images as they are, since flipped or zoomed copies let no more leave early.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import has_fit_parameter

from offramp_calibrate.classifiers import KINDS, LS_SVM, REGRESSION, Settings
from offramp_calibrate.evidence import UNKNOWN, Floats, Integers
from offramp_calibrate.least_squares import leave_group_out
from offramp_calibrate.scaling import LINEAR, SCALINGS, Scaling

PENALTIES = (0.1, 0.3, 1.0, 4.0)
SCREENING_PENALTY = 0.3
SKLEARN_PENALTY = 0.5  # what scikit-learn's default C = 1 amounts to
ABSENT_SCORE = -2.0  # of a class with no training image; targets are ±1
_FOLDS = 5
_LOWEST_LOGIT = -20  # under the best; further down, a softmax or a sigmoid has lost its digits


@dataclass(frozen=True)
class Head:
    kind: str  # a key of KINDS
    scaling: Scaling
    classifier: Any  # fitted
    present: Integers  # the classes that it scores: those that have images
    class_count: int

    def scores(self, features: Floats) -> Floats:
        """Images × classes, even for two classes."""
        scores = KINDS[self.kind].scores(self.classifier, self.scaling.apply(features))
        return _widen(scores, self.present, self.class_count)


@dataclass(frozen=True)
class Trainer:
    """Fits heads to one set of images. Their features are given in the order of `labels`."""

    labels: Integers  # the labelled images come first
    groups: Integers
    class_count: int
    balanced: bool = True  # whether every class weighs the same, however few its images
    seed: int = 0
    scaling: str = SCALINGS[0]
    logits: Floats | None = None  # of the classifier whose answers are the labels

    def fit(self, features: Floats, head: str, penalty: float, rows: Any = None) -> Head:
        rows = self._labelled if rows is None else rows
        kind, scaling = self._kind_and_scaling(head, features[rows])
        present, sizes = np.unique(self.labels[rows], return_counts=True)
        classifier = KINDS[kind].make(Settings(penalty, self.seed, int(np.median(sizes))))
        targets = self._targets(rows, present) if kind == REGRESSION else self.labels[rows]
        weights = [self._weights(rows)] if has_fit_parameter(classifier, "sample_weight") else []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the held-out scores will tell
            warnings.filterwarnings("ignore", "The number of unique classes")
            classifier.fit(scaling.apply(features[rows]), targets, *weights)
        return Head(kind, scaling, classifier, present, self.class_count)

    def out_of_fold(
        self, features: Floats, head: str, penalties: Sequence[float]
    ) -> Iterator[Floats]:
        """For each penalty, every image's scores from a head that never saw its group."""
        labelled = features[self._labelled]
        if head == LS_SVM:
            held_out = self._leave_groups_out(labelled, penalties)
        else:
            held_out = (self._cross_validate(labelled, head, penalty) for penalty in penalties)
        unlabelled = features[len(labelled) :]
        for penalty, scores in zip(penalties, held_out, strict=True):
            if len(unlabelled):
                scores = np.vstack([scores, self.fit(features, head, penalty).scores(unlabelled)])
            yield scores

    def misfit(self, scores: Floats, rows: Any = None) -> float:
        """Log loss at the best temperature: it ranks heads as accuracy does, with less noise."""
        rows = self._labelled if rows is None else rows
        scores, labels, weights = scores[rows], self.labels[rows], self._weights(rows)
        gaps = scores - scores[np.arange(len(labels)), labels, np.newaxis]
        highest = gaps.max(axis=1, keepdims=True)

        def loss(log_sharpness: float) -> float:
            sharpness = math.exp(log_sharpness)
            rest = np.exp(sharpness * (gaps - highest)).sum(axis=1)
            return float(weights @ (sharpness * highest[:, 0] + np.log(rest))) / len(labels)

        return float(minimize_scalar(loss, bounds=(-2, 4), options={"xatol": 0.02}).fun)

    def folds(self, count: int) -> Integers:
        return deal_folds(self.labels, self.groups, count, self.seed)

    @property
    def _labelled(self) -> slice:
        return slice(np.count_nonzero(self.labels != UNKNOWN))

    def _weights(self, rows: Any) -> Floats:
        labels = self.labels[rows]
        weights = 1 / np.bincount(labels)[labels] if self.balanced else np.ones(len(labels))
        return np.asarray(weights / weights.mean(), np.float32)

    def _kind_and_scaling(self, head: str, features: Floats) -> tuple[str, Scaling]:
        if head == LS_SVM and self.logits is not None:
            return REGRESSION, Scaling.of(features, LINEAR)
        return head, Scaling.of(features, self.scaling)

    def _targets(self, rows: Any, present: Integers) -> Floats:
        """What least squares aims at: ±1, or the classifier's logits about their mean."""
        if self.logits is None:
            return np.where(self.labels[rows, np.newaxis] == present, 1, -1).astype(np.float32)
        logits = self.logits[rows][:, present]
        logits = (logits - logits.max(axis=1, keepdims=True)).clip(_LOWEST_LOGIT)
        return np.asarray(logits - logits.mean(axis=1, keepdims=True))

    def _leave_groups_out(self, features: Floats, penalties: Sequence[float]) -> Iterator[Floats]:
        rows = self._labelled
        labels, groups, weights = self.labels[rows], self.groups[rows], self._weights(rows)
        present = np.unique(labels)
        scaled = self._kind_and_scaling(LS_SVM, features)[1].apply(features)
        # Without its only group, a class would have had no score at all.
        sources = np.bincount(np.unique([labels, groups], axis=1)[0])
        alone = np.flatnonzero(sources[labels] == 1)
        for scores in leave_group_out(
            scaled, self._targets(rows, present), weights, groups, penalties
        ):
            wide = _widen(scores, present, self.class_count)
            wide[alone, labels[alone]] = ABSENT_SCORE
            yield wide

    def _cross_validate(self, features: Floats, head: str, penalty: float) -> Floats:
        folds = self.folds(_FOLDS)
        scores = np.full((len(features), self.class_count), ABSENT_SCORE, np.float32)
        for fold in np.unique(folds):
            kept, left_out = np.flatnonzero(folds != fold), folds == fold
            if len(set(self.labels[kept])) > 1:
                scores[left_out] = self.fit(features, head, penalty, kept).scores(
                    features[left_out]
                )
        return scores


def deal_folds(labels: Integers, groups: Integers, count: int, seed: int) -> Integers:
    """A fold for each labelled image: groups stay whole, and are dealt out class by class."""
    _, first, group_of = np.unique(
        groups[labels != UNKNOWN], return_index=True, return_inverse=True
    )
    shuffled = np.random.default_rng(seed).permutation(len(first))
    dealing_order = np.lexsort([shuffled, labels[first]])
    return np.asarray(np.argsort(dealing_order)[group_of] % count)


def _widen(scores: Floats, present: Integers, class_count: int) -> Floats:
    wide = np.full((len(scores), class_count), ABSENT_SCORE, np.float32)
    wide[:, present] = scores
    return wide
