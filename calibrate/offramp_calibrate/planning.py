"""Search for the fastest plan. The search only picks exits; their thresholds come from the rule."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from offramp_calibrate.evidence import Evidence, Outcomes, route, shares
from offramp_calibrate.promise import Promise
from offramp_calibrate.rules import RULES

MOST_EXITS = 6
_LEAST_GAIN = 1.02  # from one more exit; less is within the noise of timings and of the search


@dataclass(frozen=True, eq=False)
class Candidate:
    size: Any  # exits run from small sizes to large
    depth: float  # and within a size from shallow to deep
    precision: Hashable
    outcomes: Outcomes
    reach: float  # the backbone's time from the image to the cut
    toll: float  # the time of the head and the hand-over


class Plan(NamedTuple):
    exits: tuple[Candidate, ...]
    cost: float  # mean time an image

    @property
    def merit(self) -> float:
        return self.cost * _LEAST_GAIN ** len(self.exits)


def stage_costs(exits: Sequence[Candidate]) -> list[float]:
    continued = [0, *(a.reach if a.size == b.size else 0 for a, b in pairwise(exits))]
    return [exit.reach - done + exit.toll for exit, done in zip(exits, continued, strict=True)]


class Planner:
    def __init__(self, evidence: Evidence, reference: Candidate, rule: str, alpha: float) -> None:
        """The exits of `evidence` are ignored; its reference is `reference`."""
        self._evidence, self._reference = evidence, reference
        self._rule, self._alpha = rule, alpha
        self._promise: Callable[[Candidate], Promise] = cache(
            lambda last: Promise(self.evidence([last]), rule == "disagreements")
        )

    def evidence(self, exits: Sequence[Candidate]) -> Evidence:
        return self._evidence.with_exits(
            [exit.outcomes for exit in exits], last_is_reference=exits[-1] is self._reference
        )

    def may_end(self, last: Candidate) -> bool:
        return self._promise(last).loss([], [])[1] <= self._alpha

    def price(self, exits: Sequence[Candidate]) -> Plan:
        outcomes = [exit.outcomes for exit in exits]
        if RULES[self._rule].promises:  # the same as the rule's, without setting up each time
            thresholds = self._promise(exits[-1]).thresholds(outcomes[:-1], self._alpha)
        else:
            thresholds = RULES[self._rule].thresholds(self.evidence(exits), self._alpha)
        leaving = shares(route(outcomes, thresholds)[0], len(exits))
        return Plan(tuple(exits), float(leaving @ np.cumsum(stage_costs(exits))))

    def rank(self, plans: Iterable[Sequence[Candidate]]) -> list[Plan]:
        """Those of the plans whose last exit keeps the promise, fastest first."""
        priced = (self.price(exits) for exits in plans if self.may_end(exits[-1]))
        return sorted(priced, key=lambda plan: plan.merit)

    def search(self, candidates: Sequence[Candidate], to_reference: bool = False) -> list[Plan]:
        """The best plan found for each last exit worth trying, fastest first.

        If the reference is a candidate it is tried alone too, so the first is never slower.
        """
        lasts = [self._reference] if to_reference else self._last_exits(candidates)
        return self.rank(self._improve(last, candidates).exits for last in lasts)

    def _last_exits(self, candidates: Sequence[Candidate]) -> Iterator[Candidate]:
        """The reference, and those that keep the promise more safely than any cheaper one."""
        safest = self._alpha
        for last in sorted(candidates, key=lambda exit: exit.reach + exit.toll):
            bound = self._promise(last).loss([], [])[1]
            if last is self._reference or bound <= safest:
                safest = bound if last is not self._reference else safest
                yield last

    def _improve(self, last: Candidate, candidates: Sequence[Candidate]) -> Plan:
        """Add, drop or swap one early exit at a time, for as long as that helps."""
        earlier = [exit for exit in candidates if _order(exit) < _order(last)]
        best = self.price([last])
        while True:
            neighbours = (self.price([*early, last]) for early in _neighbours(best.exits, earlier))
            challenger = min(neighbours, key=lambda plan: plan.merit, default=best)
            if challenger.merit >= best.merit:
                return best
            best = challenger


def _neighbours(plan: Sequence[Candidate], pool: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    *early, last = plan
    reduced = [[exit for exit in early if exit is not dropped] for dropped in early]
    yield from reduced
    for kept in [*reduced, early] if len(plan) < MOST_EXITS else reduced:
        for added in pool:
            if all(_compatible(added, exit) for exit in (*kept, last)):
                yield sorted([*kept, added], key=_order)


def _compatible(a: Candidate, b: Candidate) -> bool:
    return bool(a.size != b.size or (a.precision == b.precision and a.depth != b.depth))


def _order(exit: Candidate) -> tuple[Any, float]:
    return exit.size, exit.depth
