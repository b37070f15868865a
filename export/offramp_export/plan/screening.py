"""Score the candidates on growing samples of the images, and drop the hopeless after each."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from offramp_calibrate.evidence import UNKNOWN
from offramp_export.backbones.backbone import Backbone
from offramp_export.lanes.exits import Exit, by_lane
from offramp_export.plan.costs import costs_of
from offramp_export.plan.job import Job
from offramp_export.plan.panel import Panel, Scores
from offramp_export.plan.pool import Pool, ranked_references
from offramp_export.plan.space import space_of
from offramp_export.plan.survey import FastPrecision, Survey, survey

log = logging.getLogger(__name__)

_SCREENING_IMAGES = 3200  # a head's cost grows with their square, and a ranking gains little
_FIRST_IMAGES, _FIRST_OF_EACH_CLASS, _GROWTH = 400, 4, 2.7
_REFERENCES_KEPT = 3  # of each backbone that may yet have the best


class Screening(NamedTuple):
    panel: Panel  # the last and largest sample
    scores: Scores  # of the survivors
    faster: dict[Backbone, FastPrecision]
    gains: dict[Exit, float]  # of exits in a fast precision, on the last sample that they were in


def screen(job: Job, alphas: Sequence[float]) -> Screening:
    """What survives is enough to plan for any of `alphas`."""
    first, *later = (job.split.sample(size, job.request.seed) for size in _sample_sizes(job))
    panel = Panel(job, first)
    surveyed = survey(panel, max(alphas))
    scores, gains = surveyed.scores, _gains_on_fp32(panel, surveyed.scores)
    if not space_of(job).is_searched:
        return Screening(panel, scores, surveyed.faster, gains)
    for number, sample in enumerate(later):
        survivors = _survivors(panel, scores, surveyed, alphas, is_first=not number)
        panel = Panel(job, sample)
        scores = panel.screen(survivors)
        gains |= _gains_on_fp32(panel, scores)
    survivors = _survivors(panel, scores, surveyed, alphas, is_first=not later)
    return Screening(panel, {exit: scores[exit] for exit in survivors}, surveyed.faster, gains)


def _gains_on_fp32(panel: Panel, scores: Scores) -> dict[Exit, float]:
    twins = {x: twin for x in scores if x != (twin := x.in_precision("fp32")) and twin in scores}
    return {
        exit: panel.gain(scores[exit].answers, scores[twin].answers) for exit, twin in twins.items()
    }


def _sample_sizes(job: Job) -> list[int]:
    labels, sizes = job.split.labels, [_SCREENING_IMAGES]
    classes = len(set(labels) - {UNKNOWN})
    size = float(min(len(labels), _SCREENING_IMAGES))
    least = max(_FIRST_IMAGES, _FIRST_OF_EACH_CLASS * classes)
    while space_of(job).is_searched and size > 1.5 * least:
        size = max(size / _GROWTH, least)
        sizes.insert(0, round(size))
    return sizes


def _survivors(
    panel: Panel, scores: Scores, surveyed: Survey, alphas: Sequence[float], is_first: bool
) -> list[Exit]:
    """Whatever may be the reference, the exits of the best plans for it, and their neighbours.

    Plans for larger and smaller alphas bring in the lanes on either side of those that look best.
    Small lanes gain the most from more images, and cost little, so the first sample drops few.
    """
    job, request = panel.job, panel.job.request
    contenders, costs = _contenders(panel, scores), costs_of(job, surveyed.profile, scores)
    used: set[Exit] = set()
    cheap: set[Exit] = set()
    for leader, *_ in contenders.values():
        pool = Pool(panel, scores, costs, leader)
        plans = [plan for alpha in alphas for plan in pool.propose(alpha, request.max_ms)]
        used.update(pool.exits_in(plans))
        if is_first:
            starts = [plan.exits[0].time_alone for plan in plans if len(plan.exits) > 1]
            cheap.update(x for x in pool.shortlist() if sum(costs[x]) <= max(starts, default=0))
    kept, neighbours = set(cheap), 2 if is_first else 1
    for lane in by_lane(scores).values():
        for place in (place for place, exit in enumerate(lane) if exit in used):
            kept.update(lane[max(0, place - neighbours) : place + neighbours + 1])
    references = {exit for exits in contenders.values() for exit in exits}
    if is_first or request.precision != "auto":  # one of these may have to stand in for its twin
        kept.update(x for x in scores if x.in_precision("fp32") in references)
    survivors = [exit for exit in scores if exit in kept or exit in references]
    log.info(
        "On %d images, %d of %d exits stay in the running, in %d lanes.",
        *(len(panel.split.pictures), len(survivors), len(scores), len(by_lane(survivors))),
    )
    return survivors


def _contenders(panel: Panel, scores: Scores) -> dict[Backbone, list[Exit]]:
    """The best few references of each backbone whose best is not plainly beaten."""
    ranked = ranked_references(panel.job, scores)
    by_backbone: dict[Backbone, list[Exit]] = {}
    for exit in ranked:
        by_backbone.setdefault(exit.backbone, []).append(exit)
    return {
        backbone: exits[:_REFERENCES_KEPT]
        for backbone, exits in by_backbone.items()
        if not panel.is_plainly_worse(scores[exits[0]], scores[ranked[0]])
    }
