"""A rule is a confidence measure and a way to set the exits' thresholds on it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Outcomes, route
from offramp_calibrate.promise import Promise

Finder = Callable[[Evidence, float], list[float]]
"""From alpha to a threshold for every exit. Only a model that rejects uses the last."""

_PAPERS_FIXED_THRESHOLD = 0.06
_COMMON_TRIALS = 200


class Rule(NamedTuple):
    confidence: str  # a key of CONFIDENCES
    find: Finder
    promises: bool = False  # whether alpha bounds the loss against the reference
    forgives: bool = True  # whether a label can show that a changed answer did no harm
    is_common: bool = False  # whether all exits share one threshold, which the user may then give
    is_fixed: bool = False  # whether its thresholds owe nothing to the images
    head: str | None = None  # what the rule was published with, in place of the method's
    pooling: str | None = None

    def thresholds(self, evidence: Evidence, alpha: float) -> list[float]:
        """Those of the early exits."""
        return self.find(evidence, alpha)[:-1]


def eq4(wrong_scores: Floats, rate: float) -> float:
    """Eq. 4 of Savchenko (2020): the floor(rate × n)-th largest wrong-class score.

    Where that count is zero, it is the largest.
    """
    return float(np.sort(wrong_scores)[-max(_count(rate, len(wrong_scores)), 1)])


def best_wrong_scores(exit: Outcomes, labels: Integers) -> Floats:
    """The list S of Fig. 1: each labelled image's highest score for a class that is not its own."""
    wrong: Floats = np.where(exit.answers == labels, exit.scores[:, 1], exit.scores[:, 0])
    return np.compress(labels != UNKNOWN, wrong)


def _by_eq4(schedule: Callable[[int], int]) -> Finder:
    """Exit m of M gets the rate alpha × schedule(m) / M."""
    return lambda evidence, alpha: [
        eq4(best_wrong_scores(exit, evidence.labels), alpha * schedule(m) / len(evidence.exits))
        for m, exit in enumerate(evidence.exits, 1)
    ]


def _promising(forgives: bool) -> Rule:
    def find(evidence: Evidence, alpha: float) -> list[float]:
        return [*Promise(evidence, alpha, forgives).thresholds(), -math.inf]

    return Rule("margin", find, promises=True, forgives=forgives)


def _by_errors(most_to_pass: Callable[[Integers, float], int]) -> Finder:
    """Each exit on its own. `most_to_pass` sees the errors among the 1, 2, … surest images."""

    def threshold(exit: Outcomes, labels: Integers, alpha: float) -> float:
        rows = exit.surest_first[labels[exit.surest_first] != UNKNOWN]
        passing = most_to_pass(np.cumsum(exit.answers[rows] != labels[rows]), alpha)
        return float(exit.confidence[rows[min(passing, len(rows) - 1)]])

    return lambda evidence, alpha: [threshold(e, evidence.labels, alpha) for e in evidence.exits]


def _share_of_all(errors: Integers, alpha: float) -> int:
    """The rule of the paper's own script: those that pass and are wrong, among all images."""
    return int(np.sum(errors <= _count(alpha, len(errors))))


def _share_of_passing(errors: Integers, alpha: float) -> int:
    """Berestizshevsky and Even (2019): within alpha of the exit's best accuracy at any level."""
    rates = errors / np.arange(1, len(errors) + 1)
    return int(np.flatnonzero(rates <= rates.min() + alpha + 1e-9)[-1]) + 1


def _common(evidence: Evidence, alpha: float) -> list[float]:
    """One threshold, lowered for as long as accuracy stays within alpha of the last exit's."""
    exits, labelled = evidence.exits, evidence.labels != UNKNOWN
    if len(exits) == 1:  # nothing to compare with, but it may have to reject
        return _by_errors(_share_of_all)(evidence, alpha)

    def accuracy(threshold: float) -> float:
        answers = route(exits, [threshold] * (len(exits) - 1))[1]
        return float(np.mean((answers == evidence.labels)[labelled]))

    confidences = np.concatenate([exit.confidence for exit in exits[:-1]])
    trials = np.quantile(confidences, np.linspace(1, 0, _COMMON_TRIALS), method="nearest").tolist()
    least = accuracy(math.inf) - alpha - 1e-9
    too_low = next((i for i, each in enumerate(trials) if accuracy(each) < least), len(trials))
    return [trials[too_low - 1]] * len(exits)


def _fixed(threshold: float) -> Finder:
    return lambda evidence, alpha: [threshold] * len(evidence.exits)


def _count(rate: float, images: int) -> int:
    return math.floor(rate * images + 1e-9)


RULES = {
    "harms": _promising(forgives=True),
    "disagreements": _promising(forgives=False),
    "benjamini-hochberg": Rule("top", _by_eq4(lambda m: m)),
    "bonferroni": Rule("top", _by_eq4(lambda m: 1)),
    "flat": Rule("top", _by_errors(_share_of_all)),
    "fixed": Rule("top", _fixed(_PAPERS_FIXED_THRESHOLD), is_common=True, is_fixed=True),
    "branchynet": Rule("entropy", _common, is_common=True, head="logistic"),
    "cascaded": Rule("posterior", _by_errors(_share_of_passing), head="logistic"),
    "cdl": Rule("posterior", _common, is_common=True, head="logistic", pooling="none"),
}


def rule_named(name: str) -> Rule:
    """A key of RULES, or `KEY=THRESHOLD` where the user gave the threshold."""
    key, _, given = name.partition("=")
    rule = RULES[key]
    sign = -1 if rule.confidence == "entropy" else 1
    return rule._replace(find=_fixed(sign * float(given)), is_fixed=True) if given else rule
