"""The default rule: climb a ladder of ever lower thresholds, and stop before the first that fails.

The ladder is laid out before any loss is counted, and a rung is taken only if it and all below it
have their bound within alpha. To end on a rung that truly loses more, the climb must pass the
lowest such rung, which happens with a chance of at most the risk, however many rungs there are.
"""

import math
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from offramp_calibrate.evidence import Evidence, Integers
from offramp_calibrate.losses import Loss, LossMeter, images_needed
from offramp_calibrate.schedule import Gate, change_chances, less_sure_half, spend

_LOWEST_RUNG = 0.01  # changed answers expected among all the images, so it next to never fails
_RUNG_RATIO = 1.05


class Promise:
    """What the early exits of `evidence` may do, if at most alpha is to be lost."""

    def __init__(self, evidence: Evidence, alpha: float, forgives: bool = True) -> None:
        self.evidence, self.alpha = evidence, alpha
        self.everything = LossMeter(evidence, None, forgives)
        self.newest = None
        if evidence.newest is not None:
            self.newest = LossMeter(evidence, evidence.newest, forgives)
        # The newest images are tested alone, or the older ones would outvote a change in the data.
        self.meter = self.everything
        if self.newest and self.newest.worth + 1e-6 >= images_needed(alpha, evidence.risk):
            self.meter = self.newest

    @property
    def is_within_reach(self) -> bool:
        """Whether the last exit alone keeps it. If not, no threshold can."""
        return self.last_exit_loss().bound <= self.alpha

    @property
    def lacks_new_images(self) -> bool:
        return self.newest is not None and self.meter is not self.newest

    def last_exit_loss(self) -> Loss:
        losses = (self.meter.last_exit_loss(), self.everything.last_exit_loss())
        return max(losses, key=lambda loss: loss.bound)

    def thresholds(self) -> list[float]:
        """Those of the early exits."""
        passed = [[math.inf] * (len(self.evidence.exits) - 1)]
        if passed[0] and self.is_within_reach:
            passed += takewhile(self._passes, self._ladder())
        newest = self.newest if self.lacks_new_images else None
        if newest and newest.least_loss(passed[-1]) > self.alpha:
            # Too few to show that a rung holds, but enough to show that this one does not.
            passed[1:] = takewhile(lambda x: newest.loss(x).estimate <= self.alpha, passed[1:])
        return passed[-1]

    def _passes(self, thresholds: list[float]) -> bool:
        meters = {self.meter, self.everything}
        return all(meter.loss(thresholds).bound <= self.alpha for meter in meters)

    def _ladder(self) -> Iterator[list[float]]:
        """Thresholds for a rising budget of changed answers. It uses neither labels nor alpha."""
        reaching: Integers = np.flatnonzero(self.meter.rows)
        gates, votes = [], self.meter.votes(self.meter.rows)
        for exit in self.evidence.exits[:-1]:
            chances = change_chances(exit.confidence, exit.answers != self.meter.baseline, reaching)
            gates.append(Gate(exit.confidence, exit.surest_first, votes * chances))
            reaching = less_sure_half(exit.confidence, reaching)
        budget, thresholds = _LOWEST_RUNG, [math.inf]
        while thresholds[0] > 0:  # until the first exit answers every image that it can
            thresholds = spend(gates, np.array([budget]))[0][0].tolist()
            yield thresholds
            budget *= _RUNG_RATIO
