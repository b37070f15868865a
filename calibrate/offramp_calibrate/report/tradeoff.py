"""What other alphas would do to the evaluated images, without running the model for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offramp.cascade import stages_to_run
from offramp.format.metadata import StageInfo
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import Evidence, Integers, Outcomes, route, shares
from offramp_calibrate.promise import Promise
from offramp_calibrate.rules import rule_named
from offramp_calibrate.settings import model_thresholds, with_thresholds

_ALPHAS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)


class Point(NamedTuple):
    alpha: float
    accuracy: float
    macro_accuracy: float
    milliseconds: float  # an image, estimated
    shares: list[float]


def sweep(
    stages: Sequence[StageInfo],
    calibration: Evidence,
    exits: Sequence[Outcomes],
    labels: Integers,
    stage_times: Sequence[float],
) -> list[Point]:
    """A point for the model's own alpha, and for each other that `offramp calibrate` would accept.

    Thresholds come from `calibration` alone. `exits` and `labels` only score them.
    """
    rule, own_alpha = rule_named(stages[0].rule), stages[0].alpha
    least = 0.0
    if rule.promises:
        least = Promise(calibration, own_alpha, rule.forgives).last_exit_loss().bound
    points = []
    for alpha in sorted({own_alpha, *(alpha for alpha in _ALPHAS if alpha >= least)}):
        thresholds = model_thresholds(calibration, stages[0], alpha)
        leaves, answers = route(exits, thresholds)
        points.append(
            Point(
                alpha,
                float(np.mean(answers == labels)),
                macro_accuracy(labels, answers),
                mean_time(with_thresholds(stages, thresholds), stage_times, leaves),
                shares(leaves, len(stages)).tolist(),
            )
        )
    return points


def mean_time(stages: Sequence[StageInfo], stage_times: Sequence[float], leaves: Integers) -> float:
    """An image pays for the stages up to its exit, except closed ones that the cascade skips."""
    return float(
        sum(stage_times[index] * np.mean(leaves >= index) for index, *_ in stages_to_run(stages))
    )
