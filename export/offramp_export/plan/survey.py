"""The first look: every backbone, size and precision, on a small sample of the images."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offramp.devices.profiles import FAST_PRECISION, Profile
from offramp_calibrate.evidence import RISK
from offramp_calibrate.losses import are_enough
from offramp_export.backbones.backbone import Backbone
from offramp_export.lanes.exits import Exit, by_lane
from offramp_export.lanes.features import NonFiniteFeatures
from offramp_export.plan.costs import costs_of, profile_for
from offramp_export.plan.panel import Panel, Scored, Scores
from offramp_export.plan.space import space_of

log = logging.getLogger(__name__)

_COMPARED_CUTS = 3
_COSTLIER_POOLING = 1.02  # how much lower a wider pooling's log loss must be
_TIMED_PARTS = 3
_LEAST_SPEED_UP = 1.1
# FP32 is not tried at the small sizes if the fast precision is this much faster, and this close.
_DECISIVE_SPEED_UP, _HARMLESS_LOSS = 1.7, 0.02


class FastPrecision(NamedTuple):
    """What INT8 on a CPU, or FP16 on a GPU, does for a backbone."""

    name: str
    speed_up: float
    changed: float  # the share of its best exit's answers


class Survey(NamedTuple):
    scores: Scores
    profile: Profile  # a rough one, of a few of the exits
    faster: dict[Backbone, FastPrecision]  # those that it does speed up


def survey(panel: Panel, largest_alpha: float) -> Survey:
    job, space = panel.job, space_of(panel.job)
    worth = job.split.worth(job.task.mimics_classifier)
    has_choice = not space.is_searched or are_enough(worth, largest_alpha, RISK)
    scores: dict[Exit, Scored] = {}
    lanes: dict[Backbone, tuple[list[Exit], list[Exit]]] = {}
    for backbone in job.backbones:
        pooling, scored = _in_best_pooling(panel, backbone)
        scores |= scored
        others = space.other_lanes(backbone, pooling) if has_choice else []
        lanes[backbone] = list(scored), others

    precision = job.request.precision
    fast = FAST_PRECISION[job.device.kind] if precision == "auto" else precision
    timed = []
    for exits in ([*main, *others] for main, others in lanes.values()):
        timed += _few_to_time(exits)
        timed += (exit.in_precision(fast) for exit in _few_to_time(space.convertible(exits)))
    profile = profile_for(job, timed)
    faster = {}
    for backbone, (main, others) in lanes.items():
        convertible = space.convertible([*main, *others])
        if precision != "auto":
            wanted = (exit.in_precision(precision) for exit in convertible)
            scores |= panel.screen([exit for exit in wanted if exit not in scores])
            continue
        speed_up = _speed_up(panel, profile, convertible, fast)
        quick = _screened_in(panel, convertible, fast) if speed_up > _LEAST_SPEED_UP else {}
        twins = {x: quick[twin] for x in main if (twin := x.in_precision(fast)) in quick}
        loss = np.inf
        if twins:
            best = max(twins, key=lambda exit: scores[exit].accuracy)
            changed = scores[best].answers != twins[best].answers
            faster[backbone] = FastPrecision(fast, speed_up, float(changed.mean()))
            loss = scores[best].accuracy - max(each.accuracy for each in twins.values())
        scores |= quick
        if speed_up < _DECISIVE_SPEED_UP or loss > _HARMLESS_LOSS:
            scores |= panel.screen(others)
    return Survey(scores, profile, faster)


def _in_best_pooling(panel: Panel, backbone: Backbone) -> tuple[str, Scores]:
    """The pooling whose best few exits fit best, and the backbone's main lane in it."""
    space, poolings = space_of(panel.job), panel.job.request.poolings
    lanes = {pooling: space.main_lane(backbone, pooling) for pooling in poolings}
    scores = panel.screen(exit for lane in lanes.values() for exit in lane)

    def misfit(pooling: str) -> float:
        own = sorted(scores[exit].misfit for exit in lanes[pooling] if exit.pooling == pooling)
        return sum(own[:_COMPARED_CUTS]) * _COSTLIER_POOLING ** poolings.index(pooling)

    best = min(poolings, key=misfit)
    return best, {exit: scores[exit] for exit in lanes[best]}


def _few_to_time(exits: Sequence[Exit]) -> list[Exit]:
    """Of one backbone: a few in its smallest lane and its largest. The rest lie between them."""
    lanes = list(by_lane(exits).values())
    ends = (*lanes[:1], *lanes[-1:])
    return [exit for lane in ends for exit in lane[:: -math.ceil(len(lane) / _TIMED_PARTS)]]


def _speed_up(panel: Panel, profile: Profile, exits: Sequence[Exit], fast: str) -> float:
    if not exits:
        return 1
    costliest = list(by_lane(exits).values())[-1][-1]
    slow, quick = costs_of(panel.job, profile, [costliest, costliest.in_precision(fast)]).values()
    speed_up = sum(slow) / sum(quick)
    log.info(
        "%s runs %s at %.1f times the speed of FP32.",
        fast.upper(),
        costliest.backbone.name,
        speed_up,
    )
    return speed_up


def _screened_in(panel: Panel, exits: Sequence[Exit], precision: str) -> Scores:
    try:
        return panel.screen(exit.in_precision(precision) for exit in exits)
    except NonFiniteFeatures:
        log.info(
            "%s overflows in %s, so it stays in FP32.", exits[0].backbone.name, precision.upper()
        )
        return {}
