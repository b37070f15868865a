"""Classifiers of pooled features, and their scores on images that they were not fitted on."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import has_fit_parameter

from offramp_calibrate.classifiers import HEADS, LS_SVM, Settings
from offramp_calibrate.evidence import UNKNOWN, Floats, Integers
from offramp_calibrate.least_squares import leave_group_out

PENALTIES = (0.1, 0.3, 1.0, 4.0)
SCREENING_PENALTY = 0.3
SKLEARN_PENALTY = 0.5  # what scikit-learn's default C = 1 amounts to
SCALINGS = ("standard-l2", "standard", "l2", "none")
ABSENT_SCORE = -2.0  # of a class with no training image; targets are ±1
_FOLDS = 5
_SCALE_FLOOR = 0.05  # of the mean deviation, so that a nearly dead channel is not blown up


class Scaling(NamedTuple):
    """Standardise, then L2-normalise. A name in SCALINGS says which of the two are done."""

    mean: Floats
    factor: Floats
    normalises: bool = True

    @classmethod
    def of(cls, features: Floats, name: str = SCALINGS[0]) -> "Scaling":
        if "standard" not in name:
            return cls(np.zeros_like(features[0]), np.ones_like(features[0]), "l2" in name)
        deviation = features.std(axis=0)
        floor = _SCALE_FLOOR * deviation.mean() or 1
        return cls(features.mean(axis=0), 1 / np.hypot(deviation, floor), "l2" in name)

    def apply(self, features: Floats) -> Floats:
        scaled = features - self.mean
        scaled *= self.factor
        if self.normalises:
            scaled /= np.sqrt(np.einsum("ij,ij->i", scaled, scaled)).clip(1e-6)[:, np.newaxis]
        return scaled


@dataclass(frozen=True)
class Head:
    kind: str  # a key of HEADS
    scaling: Scaling
    classifier: Any  # fitted, on the classes that have images
    class_count: int

    def scores(self, features: Floats) -> Floats:
        """Images × classes, even for two classes."""
        present = HEADS[self.kind].scores(self.classifier, self.scaling.apply(features))
        return _widen(present, self.classifier.classes_, self.class_count)


@dataclass(frozen=True)
class Trainer:
    """Fits heads to one set of images. Their features are given in the order of `labels`."""

    labels: Integers  # the labelled images come first
    groups: Integers
    class_count: int
    balanced: bool = True  # whether every class weighs the same, however few its images
    seed: int = 0
    scaling: str = SCALINGS[0]

    def fit(self, features: Floats, head: str, penalty: float, rows: Any = None) -> Head:
        rows = self._labelled if rows is None else rows
        scaling, labels = Scaling.of(features[rows], self.scaling), self.labels[rows]
        class_size = int(np.median(np.unique(labels, return_counts=True)[1]))
        classifier = HEADS[head].make(Settings(penalty, self.seed, class_size))
        weights = [self._weights(rows)] if has_fit_parameter(classifier, "sample_weight") else []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the held-out scores will tell
            warnings.filterwarnings("ignore", "The number of unique classes")
            classifier.fit(scaling.apply(features[rows]), labels, *weights)
        return Head(head, scaling, classifier, self.class_count)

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
        """A fold for each labelled image: groups stay whole, and are dealt out class by class."""
        labels, groups = self.labels[self._labelled], self.groups[self._labelled]
        _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
        shuffled = np.random.default_rng(self.seed).permutation(len(first))
        dealing_order = np.lexsort([shuffled, labels[first]])
        return np.asarray(np.argsort(dealing_order)[group_of] % count)

    @property
    def _labelled(self) -> slice:
        return slice(np.count_nonzero(self.labels != UNKNOWN))

    def _weights(self, rows: Any) -> Floats:
        labels = self.labels[rows]
        weights = 1 / np.bincount(labels)[labels] if self.balanced else np.ones(len(labels))
        return np.asarray(weights / weights.mean(), np.float32)

    def _leave_groups_out(self, features: Floats, penalties: Sequence[float]) -> Iterator[Floats]:
        labels, groups = self.labels[self._labelled], self.groups[self._labelled]
        present = np.unique(labels)
        targets = np.where(labels[:, np.newaxis] == present, 1, -1).astype(np.float32)
        scaled = Scaling.of(features, self.scaling).apply(features)
        weights = self._weights(self._labelled)
        for scores in leave_group_out(scaled, targets, weights, groups, penalties):
            yield _widen(scores, present, self.class_count)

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


def _widen(scores: Floats, present: Integers, class_count: int) -> Floats:
    wide = np.full((len(scores), class_count), ABSENT_SCORE, np.float32)
    wide[:, present] = scores
    return wide
