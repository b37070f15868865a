"""A rule is a confidence measure and a way to set the early exits' thresholds on it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Outcomes
from offramp_calibrate.promise import Promise


class Rule(NamedTuple):
    confidence: str  # a key of CONFIDENCES
    thresholds: Callable[[Evidence, float], list[float]]  # one for each exit but the last
    promises: bool = False  # whether alpha bounds the loss against the reference


def eq4(wrong_scores: Floats, rate: float) -> float:
    """Eq. 4 of Savchenko (2020): the floor(rate × n)-th largest wrong-class score.

    Where that count is zero, it is the largest.
    """
    count = math.floor(rate * len(wrong_scores) + 1e-9)
    return float(np.sort(wrong_scores)[-max(count, 1)])


def best_wrong_scores(exit: Outcomes, labels: Integers) -> Floats:
    """The list S of Fig. 1: each labelled image's highest score for a class that is not its own."""
    wrong: Floats = np.where(exit.answers == labels, exit.scores[:, 1], exit.scores[:, 0])
    return np.compress(labels != UNKNOWN, wrong)


def _by_eq4(schedule: Callable[[int], int]) -> Rule:
    """Exit m of M gets the rate alpha × schedule(m) / M."""

    def thresholds(evidence: Evidence, alpha: float) -> list[float]:
        return [
            eq4(best_wrong_scores(exit, evidence.labels), alpha * schedule(m) / len(evidence.exits))
            for m, exit in enumerate(evidence.exits[:-1], 1)
        ]

    return Rule("top", thresholds)


def _by_promise(count_disagreements: bool) -> Rule:
    def thresholds(evidence: Evidence, alpha: float) -> list[float]:
        return Promise(evidence, count_disagreements).thresholds(evidence.exits[:-1], alpha)

    return Rule("margin", thresholds, promises=True)


RULES = {
    "harms": _by_promise(count_disagreements=False),
    "disagreements": _by_promise(count_disagreements=True),
    "benjamini-hochberg": _by_eq4(lambda m: m),
    "bonferroni": _by_eq4(lambda m: 1),
}
