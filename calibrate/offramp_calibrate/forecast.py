"""How fast a plan will be once the rule has set its thresholds, judged without its mistakes.

A search that could see which images an exit gets wrong would find the exit that was luckiest, and
the test would then count that same luck. So a forecast sees only an exit's margins, and how closely
its scores follow the reference's over all images and classes. Curves that every candidate shares
turn those into chances of a changed answer, a harm and a correction.

It underrates blends across backbones. Crediting them gained on two data sets, and lost on a third.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from offramp_calibrate.evidence import UNKNOWN, Floats, Integers, Outcomes
from offramp_calibrate.losses import Tally, are_enough, upper_bound
from offramp_calibrate.plans import Candidate, Exits, Scores, blend, stage_costs
from offramp_calibrate.schedule import Curve, Gate, less_sure_half, spend

_RUNGS = 8  # a coarse copy of the rule's ladder
_LOWEST_RUNG = 0.2  # changed answers among all the images
_HIGHEST_RUNG = 7  # times alpha
_SAMPLE_PLANS, _SAMPLE_EXITS = 16, 4
_LEADING = 4  # of the reference's classes; the scores of the others decide nothing
_MOST_BLEND = 0.35


class Stakes(NamedTuple):
    """What the rule will be asked, and what it will have to go on."""

    alpha: float
    worth: float  # of the images that it will test on; see `LossMeter.worth`
    labels: Integers  # of the images that the forecast sees; UNKNOWN where none will forgive


class _Chain(NamedTuple):
    """What the last of some exits gives, after blending."""

    scores: Floats
    leading: Floats  # their `_deviations` for the reference's leading classes
    blend: float


class _Outlook(NamedTuple):
    gate: Gate
    events: Floats  # images × 3: a one, and the chances of a harm and of a correction


class Forecast:
    def __init__(
        self, scores: Scores, exits: Sequence[Candidate], reference: Candidate, stakes: Stakes
    ) -> None:
        """For plans made of `exits`, which are given in the order that they would run in."""
        self._reference, self._stakes = reference, stakes
        self._scores, self._outcomes = scores, Outcomes.of(scores[reference], "margin", _LEADING)
        self._chain: Callable[[Exits], _Chain] = lru_cache(64)(self._chain_of)
        self._outlook = lru_cache(1024)(self._outlook_of)
        self._leading = cache(self._leading_of)
        # Even steps in the cube root put most rungs near the top, where a climb usually ends.
        ends = np.cbrt([_LOWEST_RUNG / stakes.worth, _HIGHEST_RUNG * stakes.alpha])
        self._budgets = np.linspace(ends[0], ends[1], _RUNGS) ** 3
        self._changes, self._harms, self._corrections = self._shared_curves(exits)

    def mean_time(self, exits: Exits, risk: float, otherwise: float) -> float:
        """The time an image, averaged over the rungs at which the climb may stop.

        It is `otherwise` if the climb fails at once. A plan that is slow on the low rungs pays for
        that as far as bad luck is likely to leave it there.
        """
        if not are_enough(self._stakes.worth, self._stakes.alpha, risk):
            return otherwise
        count, times = len(self._stakes.labels), np.cumsum(stage_costs(exits))
        early = [self._outlook(exits[:length]) for length in range(1, len(exits))]
        leavers = spend([each.gate for each in early], count * self._budgets)[1]
        staying, time, events = np.ones((_RUNGS, count), bool), times[-1], np.zeros((_RUNGS, 3))
        for leaving, outlook, so_far in zip(leavers, early, times, strict=False):
            here = leaving.astype(np.float32) @ outlook.events / count
            time = time - here[:, 0] * (times[-1] - so_far)
            events, staying = events + here, staying & ~leaving
        if exits[-1] is not self._reference:
            events += staying.astype(np.float32) @ self._outlook(exits).events / count
        passing = np.minimum.accumulate(self._chance_of_passing(events[:, 1], events[:, 2], risk))
        if exits[-1] is self._reference:  # the real ladder starts so low that it always passes
            passing[0] = 1
        return float(otherwise + passing @ np.diff(time * np.ones(_RUNGS), prepend=otherwise))

    def blends(self, exits: Exits) -> list[float]:
        return [self._chain(exits[: index + 1]).blend for index in range(len(exits))]

    def _chance_of_passing(self, harms: Floats, corrections: Floats, risk: float) -> Floats:
        """From the expected shares of harms and corrections."""
        weight = 1 / self._stakes.worth
        tried = np.array([harms, harms + weight])
        bound, with_one_more = upper_bound(
            Tally(tried, tried * weight), Tally(corrections, corrections * weight), weight, risk
        )
        harms_to_spare = (self._stakes.alpha - bound) / (with_one_more - bound)
        deviation = np.sqrt((harms + corrections) / weight + 1e-9)
        return np.asarray(ndtr((harms_to_spare + 0.5) / deviation))

    def _outlook_of(self, exits: Exits) -> _Outlook:
        outcomes, features = self._features(exits)
        changes, harms, corrections = (
            curve.chances(features).astype(np.float32)
            for curve in (self._changes, self._harms, self._corrections)
        )
        events = [np.ones_like(changes), changes * harms, changes * (1 - harms) * corrections]
        gate = Gate(outcomes.confidence, np.argsort(-outcomes.confidence), changes)
        return _Outlook(gate, np.column_stack(events))

    def _features(self, exits: Exits) -> tuple[Outcomes, Floats]:
        """At the same margin, an image that an earlier exit passed on is the harder one."""
        chain, wanted, is_later = self._chain(exits), self._leading(self._reference), len(exits) > 1
        outcomes = Outcomes.of(chain.scores, "margin", kept=2)
        slope = _slope(wanted, chain.leading)
        noise = math.log(1.02 - slope * _slope(chain.leading, wanted)) + 1
        margins = outcomes.confidence * max(0, slope) / (self._outcomes.confidence.mean() or 1)
        of_margin, constant = [1, is_later, noise, 0, 0], [0, 0, 0, is_later, noise]
        return outcomes, np.outer(margins, of_margin) + constant

    def _chain_of(self, exits: Exits) -> _Chain:
        own = _Chain(self._scores[exits[-1]], self._leading(exits[-1]), 0)
        if len(exits) == 1 or exits[-1] is self._reference:
            return own
        earlier = self._chain(exits[:-1])
        weight = _blend_weight(own.leading, earlier.leading, self._leading(self._reference))
        return _Chain(
            blend(own.scores, earlier.scores, weight),
            blend(own.leading, earlier.leading, weight),
            weight,
        )

    def _leading_of(self, exit: Candidate) -> Floats:
        return _deviations(self._scores[exit], self._outcomes.classes)

    def _shared_curves(self, exits: Sequence[Candidate]) -> tuple[Curve, Curve, Curve]:
        """For a changed answer; a harm, if it changed; and a correction, if that did no harm."""
        reference, labels = self._outcomes.answers, self._stakes.labels
        truth = np.where(labels == UNKNOWN, reference, labels)
        features, answers, rows = map(np.concatenate, zip(*self._sample(exits), strict=True))
        changed, was_right = answers != reference[rows], (reference == truth)[rows]
        harmless = changed & ~was_right
        return (
            Curve.fit(features, changed),
            Curve.fit(features[changed], was_right[changed]),
            Curve.fit(features[harmless], (answers == truth[rows])[harmless]),
        )

    def _sample(self, exits: Sequence[Candidate]) -> Iterator[tuple[Floats, Integers, Integers]]:
        """The images at each exit of some random plans, in which every exit answers half."""
        random = np.random.default_rng(0)
        others = [exit for exit in exits if exit is not self._reference] or exits
        for _ in range(_SAMPLE_PLANS):
            picked = np.sort(random.permutation(len(others))[:_SAMPLE_EXITS])
            plan = tuple(others[each] for each in picked)
            rows: Integers = np.arange(len(self._stakes.labels))
            for index in range(len(plan)):
                outcomes, features = self._features(plan[: index + 1])
                yield features[rows], outcomes.answers[rows], rows
                rows = less_sure_half(outcomes.confidence, rows)


def _blend_weight(own: Floats, earlier: Floats, reference: Floats) -> float:
    """Twice the earlier scores' share in the mix that is most like the reference.

    Twice, since a later exit also shares some of the reference's mistakes. An exit that is all but
    the reference itself, such as its INT8 copy, takes next to nothing from the ones before.
    """
    both = np.array([own, earlier])
    parts = np.linalg.lstsq(both @ both.T, both @ reference)[0]
    return round(float(np.clip(2 * parts[1] / max(parts.sum(), 1e-6), 0, _MOST_BLEND)), 2)


def _slope(wanted: Floats, given: Floats) -> float:
    """Of the regression of one vector on another."""
    return float(wanted @ given) / (float(given @ given) or 1)


def _deviations(scores: Floats, classes: Integers) -> Floats:
    """The scores for some classes of each image, less what is usual for the class and the image."""
    picked = np.take_along_axis(scores, classes, axis=1) - scores.mean(axis=0)[classes]
    return np.asarray(picked - picked.mean(axis=1, keepdims=True)).ravel()


def comparable_margins(scores: Sequence[Floats], reference: Floats) -> Floats:
    """Exits × images, in the scale of the reference's scores."""
    classes = Outcomes.of(reference, "margin", _LEADING).classes
    wanted = _deviations(reference, classes)
    margins = [
        Outcomes.of(each, "margin", kept=2).confidence * _slope(wanted, _deviations(each, classes))
        for each in scores
    ]
    return np.reshape(margins, (len(scores), len(reference)))
