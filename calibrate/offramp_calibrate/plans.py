"""Candidate exits, and plans made of them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offramp_calibrate.evidence import RISK, Evidence, Floats, Integers, Outcomes


@dataclass(frozen=True, eq=False)
class Candidate:
    lane: Hashable  # a backbone at one size in one precision
    depth: float  # the exits of a lane continue each other, from shallow to deep
    reach: float  # the backbone's time from the image to the cut
    overhead: float  # the time of the head and the hand-over

    @property
    def time_alone(self) -> float:
        return self.reach + self.overhead


Exits = tuple[Candidate, ...]
Scores = Mapping[Candidate, Floats]
"""Images × classes, out of fold."""


class Plan(NamedTuple):
    exits: Exits
    blends: Sequence[float]  # for each exit, the weight that it gives to the scores before it
    reference: Candidate
    risk: float = RISK  # its share of the chance that the promise may fail

    def outcomes(self, scores: Scores, confidence: str, kept: int | None = None) -> list[Outcomes]:
        given = in_chain([scores[exit] for exit in self.exits], self.blends)
        return [Outcomes.of(each, confidence, kept) for each in given]

    def evidence(
        self, images: Evidence, scores: Scores, confidence: str, kept: int | None = None
    ) -> Evidence:
        """What this plan makes of the images that `scores` are about."""
        return replace(
            images,
            reference=scores[self.reference].argmax(axis=1),
            exits=self.outcomes(scores, confidence, kept),
            last_is_reference=self.exits[-1] is self.reference,
            risk=self.risk,
        )

    def mean_time(self, leaves: Integers, weights: Floats | None = None) -> float:
        return float(np.average(np.cumsum(stage_costs(self.exits))[leaves], weights=weights))


def blend(own: Floats, earlier: Floats, weight: float) -> Floats:
    """Exits err on different images, so together they are surer than the later one alone."""
    return (1 - weight) * own + weight * earlier


def in_chain(scores: Sequence[Floats], blends: Sequence[float]) -> list[Floats]:
    """What each stage gives, from its head's own scores."""
    given: list[Floats] = []
    for own, weight in zip(scores, blends, strict=True):
        given.append(blend(own, given[-1], weight) if weight else own)
    return given


def stage_costs(exits: Sequence[Candidate]) -> list[float]:
    """A stage that continues a lane pays only for what it adds."""
    done = [0, *(a.reach * (a.lane == b.lane) for a, b in pairwise(exits))]
    return [max(0, exit.reach - x) + exit.overhead for exit, x in zip(exits, done, strict=True)]
