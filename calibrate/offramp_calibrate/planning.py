"""Search for the fastest plan. The search only picks exits; their thresholds come from the rule."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from offramp_calibrate.evidence import Evidence, Floats, Outcomes, route, shares
from offramp_calibrate.promise import Promise
from offramp_calibrate.rules import rule_named

MOST_EXITS = 6
BLEND = 0.5  # the weight of the previous exit's scores in those of an exit that blends
_LEAST_GAIN = 1.015  # from one more exit; less is within the noise of timings and of the search


@dataclass(frozen=True, eq=False)
class Candidate:
    size: Any  # exits run from small sizes to large
    depth: float  # and within a size from shallow to deep
    precision: Hashable
    scores: Floats  # images × classes, out of fold
    reach: float  # the backbone's time from the image to the cut
    toll: float  # the time of the head and the hand-over
    is_classifier: bool = False  # the user's own, whose scores stay as they are
    may_end: bool = True  # whether it may be a plan's last exit


Exits = tuple[Candidate, ...]


class Plan(NamedTuple):
    exits: Exits
    blended: bool  # whether each exit mixes the scores of the one before into its own
    cost: float = math.inf  # mean time an image; infinite if the plan cannot keep the promise

    @property
    def merit(self) -> float:
        return self.cost * _LEAST_GAIN ** len(self.exits)

    @property
    def blends(self) -> list[bool]:
        return [self.blended and i > 0 and not e.is_classifier for i, e in enumerate(self.exits)]


def blend(own: Floats, earlier: Floats) -> Floats:
    """Exits err on different images, so together they are surer than the later one alone."""
    return (1 - BLEND) * own + BLEND * earlier


def in_chain(scores: Sequence[Floats], blends: Sequence[bool]) -> list[Floats]:
    """What each stage gives, from its head's own scores."""
    given: list[Floats] = []
    for own, mixes in zip(scores, blends, strict=True):
        given.append(blend(own, given[-1]) if mixes else own)
    return given


def stage_costs(exits: Exits) -> list[float]:
    lanes = (((a.size, a.precision) == (b.size, b.precision), a.reach) for a, b in pairwise(exits))
    continued = [0, *(reach * is_same for is_same, reach in lanes)]
    return [exit.reach - done + exit.toll for exit, done in zip(exits, continued, strict=True)]


class Planner:
    def __init__(
        self, evidence: Evidence, reference: Candidate, rule: str, alpha: float, vets: bool = True
    ) -> None:
        """The exits of `evidence` are ignored; its reference is `reference`.

        A rule with no promise would make the least accurate plan the fastest. If the planner
        `vets`, it drops those that lose more than alpha.
        """
        self._evidence, self._reference, self._vets = evidence, reference, vets
        self._rule, self._alpha = rule_named(rule), alpha
        self._scores: Callable[[Exits], Floats] = lru_cache(16)(self._blended_scores)
        self._outcomes = lru_cache(512)(self._outcomes_of)
        self._priced: dict[tuple[Exits, bool], Plan] = {}

    def evidence(self, plan: Plan, kept_scores: int | None = None) -> Evidence:
        sources = [plan.exits[0 if b else i : i + 1] for i, b in enumerate(plan.blends)]
        outcomes = [self._outcomes(exits, kept_scores) for exits in sources]
        return self._evidence.with_exits(outcomes, sources[-1] == (self._reference,))

    def rank(self, choices: Iterable[Sequence[Candidate]]) -> list[Plan]:
        """The plans with these exits that keep the promise, fastest first."""
        return _ranked(self._price(tuple(exits), b) for exits in choices for b in (False, True))

    def search(self, candidates: Sequence[Candidate]) -> list[Plan]:
        """The best plans met on the way down from some starts, fastest first.

        If the reference is a candidate it is tried alone, so the first is never slower.
        """
        singles = self.rank([exit] for exit in candidates)
        starts = [*singles[:1], *(plan for plan in singles if plan.exits == (self._reference,))]
        for exits in {start.exits: None for start in starts}:
            plain = self._descend(self._price(exits, False), candidates)
            self._descend(self._price(plain.exits, True), candidates)
        return _ranked(self._priced.values())

    def _descend(self, plan: Plan, candidates: Sequence[Candidate]) -> Plan:
        """Add, drop or swap one exit at a time, for as long as that helps."""
        while True:
            others = (self._price(e, plan.blended) for e in _neighbours(plan.exits, candidates))
            best = min(others, key=lambda other: other.merit, default=plan)
            if best.merit >= plan.merit:
                return plan
            plan = best

    def _price(self, exits: Exits, blended: bool) -> Plan:
        if (exits, blended) not in self._priced:
            plan = Plan(exits, blended)
            self._priced[exits, blended] = plan._replace(cost=self._cost(plan))
        return self._priced[exits, blended]

    def _cost(self, plan: Plan) -> float:
        if not plan.exits[-1].may_end:
            return math.inf
        evidence = self.evidence(plan, kept_scores=2)
        promise, early = Promise(evidence), evidence.exits[:-1]
        if promise.loss([], [])[1] > self._alpha:
            return math.inf
        thresholds = self._rule.thresholds(evidence, self._alpha)
        must_vet = self._vets and not self._rule.promises
        if must_vet and promise.loss(early, thresholds)[1] > self._alpha:
            return math.inf
        leaves, _ = route(evidence.exits, thresholds)
        return float(shares(leaves, len(plan.exits)) @ np.cumsum(stage_costs(plan.exits)))

    def _blended_scores(self, exits: Exits) -> Floats:
        own = exits[-1].scores
        return blend(own, self._scores(exits[:-1])) if len(exits) > 1 else own

    def _outcomes_of(self, exits: Exits, kept_scores: int | None) -> Outcomes:
        return Outcomes.of(self._scores(exits), self._rule.confidence, kept_scores)


def _ranked(plans: Iterable[Plan]) -> list[Plan]:
    feasible = (plan for plan in plans if plan.cost < math.inf)
    return sorted(feasible, key=lambda plan: (plan.merit, plan.blended))


def _neighbours(exits: Exits, pool: Sequence[Candidate]) -> Iterator[Exits]:
    reduced = list(combinations(exits, len(exits) - 1))
    yield from filter(None, reduced)
    for kept in [*reduced, exits] if len(exits) < MOST_EXITS else reduced:
        for added in pool:
            if all(_compatible(added, exit) for exit in kept):
                yield tuple(sorted([*kept, added], key=lambda exit: (exit.size, exit.depth)))


def _compatible(a: Candidate, b: Candidate) -> bool:
    """A size has one precision. Only the user's classifier, which stays FP32, may start it over."""
    may_share = a.precision == b.precision or a.is_classifier or b.is_classifier
    return bool(a.size != b.size or (may_share and a.depth != b.depth))
