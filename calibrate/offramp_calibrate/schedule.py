"""From a budget of changed answers to thresholds, by the Benjamini-Hochberg schedule.

Nothing here is trusted: it only proposes thresholds, which `promise.py` then tests.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from offramp_calibrate.evidence import Floats, Integers, Mask

_WEAK_PRIOR = 0.05  # scikit-learn's alpha; it only matters where an outcome is hardly ever seen


class Curve(NamedTuple):
    """A logistic regression."""

    slopes: Floats
    intercept: float

    @classmethod
    def fit(cls, features: Floats, outcomes: Mask) -> Curve:
        """One row of each outcome is added at the origin, so that any sample has a curve."""
        features = np.vstack([features, np.zeros((2, features.shape[1]))])
        model = LogisticRegression(alpha=_WEAK_PRIOR, solver="newton-cholesky")
        model.fit(features, np.append(outcomes, [False, True]))
        return cls(model.coef_[0], float(model.intercept_[0]))

    def chances(self, features: Floats) -> Floats:
        return np.asarray(expit(features @ self.slopes + self.intercept))


class Gate(NamedTuple):
    """An early exit as the schedule sees it."""

    margins: Floats
    surest_first: Integers
    prices: Floats  # what letting each image leave takes from the budget


def change_chances(margins: Floats, changed: Mask, rows: Integers) -> Floats:
    """Each image's chance of an answer other than the reference's, as a smooth curve of its margin.

    Counting the changes themselves would put each threshold just above one, wherever luck left it.
    """
    rows = rows[margins[rows] > 0]
    scaled = margins[:, np.newaxis] / (margins[rows].mean() if len(rows) else 1)
    return Curve.fit(scaled[rows], changed[rows]).chances(scaled)


def less_sure_half(margins: Floats, rows: Integers) -> Integers:
    """They stand for the images that get past an exit, whatever its threshold turns out to be."""
    return rows[np.argsort(margins[rows], kind="stable")[: len(rows) // 2]]


def spend(gates: Sequence[Gate], budgets: Floats) -> tuple[Floats, list[Mask]]:
    """Exit m of M takes the lowest threshold at which all who have left cost budget × m / M.

    Returns the thresholds, budgets × exits, and for each exit who leaves there, budgets × images.
    No threshold is under 0, so a tie, or an image that an exit holds back, never leaves early.
    """
    thresholds, leavers = np.empty((len(budgets), len(gates))), []
    spent, left = np.zeros(len(budgets)), np.zeros((len(budgets), 1), bool)
    for m, (margins, order, prices) in enumerate(gates, 1):
        here = np.broadcast_to(~left, (len(budgets), len(margins)))
        running = np.cumsum(here.take(order, axis=1) * prices[order], axis=1)
        allowed = (budgets * m / len(gates) - spent).astype(running.dtype)
        affordable = list(map(np.searchsorted, running, allowed, strict=True))
        first_to_stay = np.append(margins[order], margins.dtype.type(0))[affordable].clip(0)
        leaving = here & (margins > first_to_stay[:, np.newaxis])
        thresholds[:, m - 1], left = first_to_stay, left | leaving
        spent += leaving @ prices
        leavers.append(leaving)
    return thresholds, leavers
