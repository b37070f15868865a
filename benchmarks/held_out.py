"""A plan's and its reference's answers on test images, from cached features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offramp_calibrate.evidence import Integers, route
from offramp_calibrate.samples import Picture
from offramp_export.plan.fitting import FittedPlan


def plan_outcomes(plan: FittedPlan, pictures: Sequence[Picture]) -> tuple[Integers, Integers]:
    """Where images would leave, and their answers: every export checks its stages against these."""
    request = plan.job.request
    thresholds = request.rule.thresholds(plan.choice.evidence, request.alpha)
    return route(plan.outcomes(pictures), thresholds)


def reference_answers(plan: FittedPlan, pictures: Sequence[Picture]) -> Integers:
    alone = replace(plan.choice, blends={plan.choice.reference: 0})
    (scores,) = FittedPlan.of(plan.job, alone).scores(pictures)
    return np.asarray(scores.argmax(axis=1))
