"""A plan's and its reference's answers on test images, from cached features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offramp_calibrate.evidence import Integers, route
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import Picture
from offramp_export.plan.jobs import Choice, Job, exit_outcomes, exit_scores, fit_heads


def plan_outcomes(
    job: Job, choice: Choice, pictures: Sequence[Picture]
) -> tuple[Integers, Integers]:
    """Where images would leave, and their answers: every export checks its stages against these."""
    scores = exit_scores(job, choice, fit_heads(job, choice, choice.exits), pictures)
    thresholds = rule_named(job.options.parts.rule).thresholds(choice.evidence, job.options.alpha)
    return route(exit_outcomes(job, choice, scores, pictures), thresholds)


def reference_answers(job: Job, choice: Choice, pictures: Sequence[Picture]) -> Integers:
    alone = replace(choice, exits=[choice.reference], blends=[0])
    (scores,) = exit_scores(job, alone, fit_heads(job, alone, alone.exits), pictures)
    return np.asarray(scores.argmax(axis=1))
