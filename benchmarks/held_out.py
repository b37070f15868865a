"""A plan's and its reference's answers on test images, from cached features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offramp_calibrate.evidence import Integers, Outcomes, route
from offramp_calibrate.rules import RULES
from offramp_calibrate.samples import Picture
from offramp_calibrate.settings import find_thresholds
from offramp_export.jobs import Choice, Job, exit_scores, fit_heads


def plan_answers(job: Job, choice: Choice, pictures: Sequence[Picture]) -> Integers:
    """What the exported stages would answer: every export checks them against these scores."""
    rule = job.options.parts.rule
    scores = exit_scores(job, choice, fit_heads(job, choice, choice.exits), pictures)
    outcomes = [Outcomes.of(each, RULES[rule].confidence) for each in scores]
    return route(outcomes, find_thresholds(choice.evidence, rule, job.options.alpha))[1]


def reference_answers(job: Job, choice: Choice, pictures: Sequence[Picture]) -> Integers:
    alone = replace(choice, exits=[choice.reference], blends=[False])
    (scores,) = exit_scores(job, alone, fit_heads(job, alone, alone.exits), pictures)
    return np.asarray(scores.argmax(axis=1))
