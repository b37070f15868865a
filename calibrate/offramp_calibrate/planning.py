"""Search for the fastest plan by its forecast, and then put it to the rule."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist, squareform

from offramp_calibrate.evidence import RISK, UNKNOWN, Evidence, route
from offramp_calibrate.forecast import Forecast, Stakes, comparable_margins
from offramp_calibrate.losses import LossMeter
from offramp_calibrate.plans import Candidate, Exits, Plan, Scores, stage_costs
from offramp_calibrate.rules import Rule

MOST_EXITS = 6
_LEAST_GAIN = 1.01  # from one more exit; less is within the noise of timings and of the search
_CLEAR_GAIN = 1.05  # past the forecast's usual error
_MINOR_RISK = 0.01  # where two plans are tested, they share the risk
_MAJOR_RISK = RISK - _MINOR_RISK
_LAST_RESORT = 3  # the search is told that a substitute, or no plan, is this many times slower


class Space(NamedTuple):
    """What a plan may be made of."""

    exits: Sequence[Candidate]
    reference: Candidate
    named: Sequence[Sequence[Candidate]] = ()  # if there are any, a plan is one of these
    endings: Collection[Candidate] | None = None  # the exits that may end a plan, if not all may
    # Where the reference may not run, this takes its place if no plan can be held against it.
    substitute: Candidate | None = None
    limit: float = math.inf  # on the time of an image that takes every stage

    def allows(self, exits: Sequence[Candidate]) -> bool:
        return sum(stage_costs(exits)) <= self.limit


class NoPlan(Exception):
    """None within the limit on its time keeps alpha."""


class Planner(NamedTuple):
    space: Space
    rule: Rule
    alpha: float

    def propose(self, images: Evidence, scores: Scores, worth: float | None = None) -> list[Plan]:
        """A plan that ends in the reference, and before it a bolder one that does not, if any.

        There is no plan at all if none is within the limit.
        `worth` is that of the images that will test them, if those are more than these.
        """
        space, safe_end = self.space, self.space.substitute or self.space.reference
        labels = np.where(images.forgiving & self.rule.forgives, images.labels, UNKNOWN)
        stakes = Stakes(self.alpha, worth or LossMeter(images).worth, labels)
        exits = _in_order(space.exits if space.named else shortlist(space, scores), safe_end)
        forecast = cache(lambda reference: Forecast(scores, exits, reference, stakes))

        def safe_time(plan: Exits, risk: float = RISK) -> float:
            if plan[-1] is not safe_end or not space.allows(plan):
                return math.inf
            return forecast(safe_end).mean_time(plan, risk, safe_end.time_alone)

        safe = self._fastest(safe_time, [(safe_end,)], exits)
        failure = safe_time(safe, _MINOR_RISK)
        has_fallback = space.allows(safe)
        bold_risk = _MAJOR_RISK if has_fallback else RISK
        if space.substitute or not has_fallback:
            failure = _LAST_RESORT * sum(stage_costs(safe))

        def bold_time(plan: Exits) -> float:
            may_end = plan[-1] is not space.reference and plan[-1] in (space.endings or exits)
            if not (may_end and space.allows(plan)):
                return math.inf
            return forecast(space.reference).mean_time(plan, bold_risk, failure)

        bold = self._fastest(bold_time, [safe, safe[:-1] or safe, *((x,) for x in exits)], exits)
        bolder = Plan(bold, forecast(space.reference).blends(bold), space.reference, bold_risk)
        if not has_fallback:
            return [bolder] if bold_time(bold) < math.inf else []
        fallback = Plan(safe, forecast(safe_end).blends(safe), safe_end)
        if space.substitute:
            is_ahead = bold_time(bold) * _LEAST_GAIN < failure
        else:
            is_ahead = bold_time(bold) * _CLEAR_GAIN < safe_time(safe)
        if is_ahead:
            return [bolder, fallback._replace(risk=_MINOR_RISK)]
        # One that is only smaller is still worth a test, but not the other plan's speed.
        if _merit(bold_time(bold), bold) < _merit(safe_time(safe), safe) and not space.substitute:
            return [bolder._replace(risk=_MINOR_RISK), fallback._replace(risk=_MAJOR_RISK)]
        return [fallback]

    def settle(
        self, proposed: Sequence[Plan], images: Evidence, scores: Scores
    ) -> tuple[Plan, Evidence]:
        """The fastest of the proposals that the rule accepts, with its evidence, or `NoPlan`."""
        accepted = []
        for plan in self._with_variants(proposed):
            evidence = plan.evidence(images, scores, self.rule.confidence)
            thresholds = self.rule.thresholds(evidence, self.alpha)
            meter = LossMeter(evidence, forgives=self.rule.forgives)
            # Under a rule with no promise, the least accurate plan would be the fastest.
            must_vet = not (self.rule.promises or self.space.named)
            if (meter.loss(thresholds) if must_vet else meter.last_exit_loss()).bound <= self.alpha:
                time = plan.mean_time(route(evidence.exits, thresholds)[0])
                merit = _merit(time, plan.exits)
                accepted.append(((plan.reference is self.space.substitute, merit), plan, evidence))
        if not accepted:
            raise NoPlan
        return min(accepted, key=lambda each: each[0])[1:]

    def _with_variants(self, proposed: Sequence[Plan]) -> Iterator[Plan]:
        yield from proposed
        if self.space.named or not proposed or proposed[-1].exits[-1] is not proposed[-1].reference:
            return
        safe = proposed[-1]
        yield Plan(safe.exits[-1:], [0], safe.reference)
        if not self.rule.promises:  # its thresholds are not those that the forecast had in mind
            for count in range(1, len(safe.exits) - 1):
                for early in combinations(safe.exits[:-1], count):
                    yield Plan((*early, safe.exits[-1]), [0] * (count + 1), safe.reference)

    def _fastest(
        self, time_of: Callable[[Exits], float], starts: Iterable[Exits], exits: list[Candidate]
    ) -> Exits:
        """From the best start, change one exit at a time for as long as that helps."""
        merit = cache(lambda plan: _merit(time_of(plan), plan))
        if self.space.named:
            return min(map(tuple, self.space.named), key=merit)
        best, before = min(starts, key=merit), None
        while best != before:
            before = best
            for place in range(MOST_EXITS):
                best = min([best, *_changed_at(place, best, exits)], key=merit)
        return best


def _merit(time: float, exits: Exits) -> float:
    """Less is better."""
    return time * _LEAST_GAIN ** len(exits)


def shortlist(space: Space, scores: Scores) -> list[Candidate]:
    """The exits that at most one other matches in mean margin at no more cost.

    A lead that is within its standard error does not count. So rivals that differ in nothing but
    luck give way to the cheapest two, and a thousand give the search no more choice than those.
    """
    end = space.substitute or space.reference
    exits = [exit for exit in space.exits if exit.reach < end.reach and exit is not end]
    times = np.array([exit.time_alone for exit in exits])
    margins = comparable_margins([scores[exit] for exit in exits], scores[space.reference])
    means, errors = margins.mean(axis=1), squareform(pdist(margins)) / margins.shape[1]
    rivals = (times <= times[:, np.newaxis]) & (means + errors > means[:, np.newaxis])
    kept = [exit for exit, beaten_by in zip(exits, rivals, strict=True) if beaten_by.sum() <= 1]
    return [exit for exit in kept if exit.lane != end.lane or exit.depth < end.depth] + [end]


def _in_order(exits: Sequence[Candidate], end: Candidate) -> list[Candidate]:
    """Cheap lanes first and the last exit's lane last, each from shallow to deep."""
    slowest_last = sorted(exits, key=lambda exit: exit.reach)
    rank = {exit.lane: index for index, exit in enumerate(slowest_last)} | {end.lane: len(exits)}
    return sorted(exits, key=lambda exit: (rank[exit.lane], exit.depth))


def _changed_at(place: int, plan: Exits, exits: list[Candidate]) -> Iterator[Exits]:
    """With the exit in that place dropped or swapped, or with one more before it."""
    before, after = plan[:place], plan[place + 1 :]
    if before or after:
        yield before + after
    first = exits.index(before[-1]) + 1 if before else 0
    for rest in (after, plan[place:]):
        if len(before + rest) < MOST_EXITS:
            for exit in exits[first : exits.index(rest[0]) if rest else None]:
                yield (*before, exit, *rest)
