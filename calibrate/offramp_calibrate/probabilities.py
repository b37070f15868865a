"""Temperatures that make a softmax of an exit's scores the chance that its answer is right."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from offramp_calibrate.evidence import Floats, Outcomes


def top_probability(exit: Outcomes, class_count: int, temperature: float) -> Floats:
    """The softmax's largest value, with the classes that were not kept at their mean score."""
    best = exit.scores[:, :1].astype(np.float64)
    kept = np.exp((exit.scores - best) / temperature).sum(axis=1)
    remaining = class_count - exit.scores.shape[1]
    others = np.exp(np.minimum(exit.others - best[:, 0], 0) / temperature)
    return np.asarray(1 / (kept + remaining * others))


def fit_temperature(
    exit: Outcomes, class_count: int, right: Floats, rows: NDArray[np.bool_]
) -> float:
    """Maximise the likelihood of `right` on some rows.

    Right answers count as (n + 1) / (n + 2), after Platt, so that an exit that made no mistake
    does not claim certainty.
    """
    target = right[rows] * (rows.sum() + 1) / (rows.sum() + 2)
    spread = float(np.mean(exit.scores[:, 0] - exit.scores[:, -1])) or 1.0

    def loss(log_temperature: float) -> float:
        top = top_probability(exit, class_count, spread * np.exp(log_temperature))[rows]
        top = top.clip(1e-12, 1 - 1e-12)
        return -float(np.sum(target * np.log(top) + (1 - target) * np.log1p(-top)))

    return spread * float(np.exp(minimize_scalar(loss, bounds=(-6, 3), method="bounded").x))
