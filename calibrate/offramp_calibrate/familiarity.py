"""How much an image is like those of some class, judged without any example of one that is not."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers
from offramp_calibrate.heads import Trainer

UNFAMILIAR = -1000.0  # the confidence of an image that an early exit may not answer
_FOLDS = 10
_HELD_BACK = 0.95


class Familiarity(NamedTuple):
    """The best score plus the likeness to the nearest class, each over its usual deviation.

    The score notices a near miss among many classes. Likeness notices a stranger among few, which
    a head that only tells two classes apart would give to one of them.
    """

    centres: Floats  # classes × features, of unit length
    score_weight: float
    likeness_weight: float
    gate: float | None = None  # what an early exit demands; the last exit has a threshold instead

    def weigh(self, best_scores: Floats, likeness: Floats) -> Floats:
        return self.score_weight * best_scores + self.likeness_weight * likeness

    def confidence(self, own: Floats, familiarity: Floats) -> Floats:
        """What the stage reports in place of the rule's measure, `own`."""
        if self.gate is None:
            return familiarity
        return np.where(familiarity > self.gate, own, np.float32(UNFAMILIAR))


def likeness_to(centres: Floats, features: Floats) -> Floats:
    """The cosine to the nearest centre."""
    return np.asarray((normalize(features) @ centres.T).max(axis=1))


def fit_familiarity(
    trainer: Trainer, features: Floats, rows: Integers, best_scores: Floats
) -> tuple[Familiarity, Floats]:
    """One exit's measure, and its values out of fold on `rows`, which have those best scores."""
    unit, labels, folds = normalize(features), trainer.labels, trainer.folds(_FOLDS)
    centres = _centres(unit, labels)
    likeness = likeness_to(centres, unit)  # which stands for the unlabelled images
    for fold in np.unique(folds):
        left_out = np.flatnonzero(folds == fold)
        others = labels.copy()
        others[left_out] = UNKNOWN
        likeness[left_out] = likeness_to(_centres(unit, others), unit[left_out])
    weights = (1 / max(float(each.std()), 1e-6) for each in (best_scores, likeness[rows]))
    measure = Familiarity(centres, *weights)
    return measure, measure.weigh(best_scores, likeness[rows])


def refusal_threshold(familiarity: Floats, share: float) -> float:
    """A new image like these is at or below it with a chance of at most `share`."""
    count = math.floor(share * (len(familiarity) + 1) + 1e-9)
    return float(np.sort(familiarity)[count - 1]) if count else -math.inf


def early_gate(known: Floats, strangers: Sequence[Floats], share: float) -> float:
    """It holds back nearly all of each sample of strangers, and at least `share` of the known."""
    samples = (sample for sample in strangers if len(sample))
    gates = [float(np.quantile(sample, _HELD_BACK, method="higher")) for sample in samples]
    return max([refusal_threshold(known, share), *gates])


def with_gates(
    evidence: Evidence,
    measures: Sequence[Familiarity],
    values: Sequence[Floats],
    of_patterns: Sequence[Floats],
    share: float,
) -> tuple[Evidence, list[Familiarity]]:
    """The last exit reports familiarity, and the others answer only what is familiar to them.

    Two kinds of image stand in for strangers, if the last exit refuses them: the odd ones among
    the known, for near misses, and random patterns, to which a shallow exit can be blind. `values`
    and `of_patterns` hold each exit's familiarity with the evidence's images and with those.
    """
    known = [each[evidence.labels != UNKNOWN] for each in values]
    refusal, gated = refusal_threshold(known[-1], share), list(measures)
    for index, measure in enumerate(measures[:-1]):
        stand_ins = [each[index][each[-1] <= refusal] for each in (known, of_patterns) if each]
        gated[index] = measure._replace(gate=early_gate(known[index], stand_ins, share))
    exits = [
        replace(outcomes, confidence=measure.confidence(outcomes.confidence, own))
        for outcomes, measure, own in zip(evidence.exits, gated, values, strict=True)
    ]
    return replace(evidence, exits=exits), gated


def _centres(unit: Floats, labels: Integers) -> Floats:
    classes = np.unique(labels[labels != UNKNOWN])
    return np.asarray(normalize([unit[labels == each].mean(axis=0) for each in classes]), "f")
