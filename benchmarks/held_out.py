"""A plan's and its reference's answers on test images, from cached features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offramp_calibrate.evidence import Integers, route
from offramp_calibrate.samples import Picture
from offramp_calibrate.settings import find_thresholds
from offramp_export.jobs import Choice, Job, exit_outcomes, exit_scores, fit_heads


def plan_answers(job: Job, choice: Choice, pictures: Sequence[Picture]) -> Integers:
    """What the exported stages would answer: every export checks them against these scores."""
    scores = exit_scores(job, choice, fit_heads(job, choice, choice.exits), pictures)
    thresholds = find_thresholds(choice.evidence, job.options.parts.rule, job.options.alpha)
    return route(exit_outcomes(job, choice, scores, pictures), thresholds)[1]


def reference_answers(job: Job, choice: Choice, pictures: Sequence[Picture]) -> Integers:
    alone = replace(choice, exits=[choice.reference], blends=[False])
    (scores,) = exit_scores(job, alone, fit_heads(job, alone, alone.exits), pictures)
    return np.asarray(scores.argmax(axis=1))
