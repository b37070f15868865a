"""The default rule: climb a ladder of ever lower thresholds, and stop before the first that fails.

The ladder is laid out before any loss is counted, and a rung is taken only if it and all below it
have their bound within alpha. To end on a rung that truly loses more, the climb must pass the
lowest such rung, which happens with a chance of at most the risk, however many rungs there are.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from offramp_calibrate.evidence import RISK, Evidence, Integers, route
from offramp_calibrate.losses import Loss, LossMeter, are_enough
from offramp_calibrate.schedule import Gate, change_chances, less_sure_half, spend

_FIRST_BUDGET = 0.01  # changed answers expected among all the images, so it next to never fails
_RUNG_RATIO = 1.05


class Promise:
    """What the early exits of `evidence` may do, if at most alpha is to be lost.

    Images that were added after the export are also tested alone, or the older ones would outvote
    a change in the data. While the newest are too few for that, so are the ones before them.
    """

    def __init__(self, evidence: Evidence, alpha: float, forgives: bool = True) -> None:
        self.evidence, self.alpha = evidence, alpha
        self.everything = LossMeter(evidence, None, forgives)
        # Another plan shared the risk only on the export's images.
        risk = RISK if evidence.last_is_reference else evidence.risk
        added = [
            LossMeter(evidence, rows, forgives, risk)
            for rows in (evidence.newest, evidence.previous)
            if rows is not None
        ]
        self.newest = added[0] if added else None
        if self.newest and self._can_bound(self.newest):
            added = [self.newest]
        self._bounded = [*filter(self._can_bound, added), self.everything]
        self._too_few = [meter for meter in added if meter not in self._bounded]
        self.meter = self._bounded[0]  # the most recent images that are enough for a bound

    @property
    def is_within_reach(self) -> bool:
        """Whether the last exit alone keeps it. If not, no threshold can."""
        return self.last_exit_loss().bound <= self.alpha

    @property
    def lacks_new_images(self) -> bool:
        return self.newest in self._too_few

    def loss(self, thresholds: Sequence[float]) -> Loss:
        """On whichever of the tested sets of images has the highest bound."""
        return max((meter.loss(thresholds) for meter in self._bounded), key=lambda x: x.bound)

    def last_exit_loss(self) -> Loss:
        return self.loss(self._closed)

    def thresholds(self) -> list[float]:
        """Those of the early exits."""
        passed = [self._closed]
        if self._closed and self.is_within_reach:
            passed += takewhile(self._passes, self._ladder())
        return passed[-1]

    @property
    def _closed(self) -> list[float]:
        return [math.inf] * (len(self.evidence.exits) - 1)

    def _can_bound(self, meter: LossMeter) -> bool:
        return are_enough(meter.worth, self.alpha, meter.risk)

    def _passes(self, thresholds: list[float]) -> bool:
        """Images that are too few to show that a rung holds can still speak against it."""
        evidence = self.evidence
        return (
            self.loss(thresholds).bound <= self.alpha
            and all(meter.loss(thresholds).estimate <= self.alpha for meter in self._too_few)
            and all(guard(route(evidence.exits, thresholds)[1]) for guard in evidence.guards)
        )

    def _ladder(self) -> Iterator[list[float]]:
        """Thresholds for a rising budget of changed answers. It uses neither labels nor alpha."""
        reaching: Integers = np.flatnonzero(self.meter.rows)
        gates, votes = [], self.meter.votes(self.meter.rows)
        for exit in self.evidence.exits[:-1]:
            chances = change_chances(exit.confidence, exit.answers != self.meter.baseline, reaching)
            gates.append(Gate(exit.confidence, exit.surest_first, votes * chances))
            reaching = less_sure_half(exit.confidence, reaching)
        budget, thresholds = _FIRST_BUDGET, [math.inf]
        while max(thresholds) > 0:  # until every exit answers every image that it can
            thresholds = spend(gates, np.array([budget]))[0][0].tolist()
            yield thresholds
            budget *= _RUNG_RATIO
