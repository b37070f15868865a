"""Choose the plan: screen many exits cheaply, then settle the few that matter on every image."""

import logging
from collections.abc import Mapping, Sequence

from offramp.devices.profiles import FAST_PRECISION
from offramp_calibrate import planning
from offramp_calibrate.classifiers import HEADS, LS_SVM
from offramp_calibrate.evidence import RISK, UNKNOWN
from offramp_calibrate.heads import PENALTIES, SCREENING_PENALTY
from offramp_calibrate.losses import LossMeter, are_enough
from offramp_calibrate.plans import Candidate
from offramp_export.lanes.exits import Exit, Lane, whole
from offramp_export.lanes.features import NonFiniteFeatures
from offramp_export.plan.costs import Cost, cost_of, time_exits
from offramp_export.plan.fitting import Choice
from offramp_export.plan.job import Job
from offramp_export.plan.panel import Panel, Scored
from offramp_export.plan.space import space_of

log = logging.getLogger(__name__)

_SCREENING_IMAGES = 3200
_FINAL_REFERENCES = 3
_LEAST_SPEED_UP = 1.1
_HARMLESS_LOSS = 0.02  # past this, FP32 is screened at every size beside the fast precision

Scores = Mapping[Exit, Scored]


def choose_fastest(job: Job) -> Choice:
    request = job.request
    panel = Panel(job, job.split.sample(_SCREENING_IMAGES, request.seed))
    scores = screen(job, panel)
    costs = exit_costs(job, list(scores))
    leading = _references(job, scores)[:_FINAL_REFERENCES]
    tuned = panel.score(LS_SVM, dict.fromkeys(leading, PENALTIES))
    reference = _references(job, tuned)[0]

    candidates = {exit: Candidate(exit.lane, exit.cut.position, *costs[exit]) for exit in scores}
    exit_of = {candidate: exit for exit, candidate in candidates.items()}
    planner = planning.Planner(
        _pool(job, candidates, reference, scores), request.rule, request.alpha
    )
    proposed = planner.propose(
        panel.evidence(tuned[reference]),
        {candidates[exit]: scored.scores for exit, scored in {**scores, **tuned}.items()},
        _worth(job, panel, tuned[reference]),
    )

    finalists = [exit_of[each] for plan in proposed for each in (*plan.exits, plan.reference)]
    tuned |= panel.score(LS_SVM, {exit: PENALTIES for exit in finalists if exit not in tuned})
    penalties = {exit: tuned[exit].penalty for exit in [reference, *finalists]}
    is_sample = len(panel.split.pictures) < len(job.split.pictures)
    if is_sample:
        panel = Panel(job, job.split)
    # Other heads are too slow to screen with, so they take over the exits and their penalties.
    if is_sample or request.head != LS_SVM:
        tuned = panel.score(request.head, {x: [each] for x, each in penalties.items()})
    plan, evidence = planner.settle(
        proposed,
        panel.evidence(tuned[reference]),
        {candidates[exit]: scored.scores for exit, scored in tuned.items()},
    )
    blends = dict(zip(map(exit_of.__getitem__, plan.exits), plan.blends, strict=True))
    return Choice(
        blends, exit_of[plan.reference], evidence, panel.counted, panel.trainer, penalties
    )


def _pool(
    job: Job, candidates: Mapping[Exit, Candidate], reference: Exit, scores: Scores
) -> planning.Space:
    precision, space = job.request.precision, space_of(job)
    allowed = {
        exit: candidate
        for exit, candidate in candidates.items()
        if precision in ("auto", exit.lane.precision) or job.task.given
    }
    return planning.Space(
        list(allowed.values()),
        candidates[reference],
        named=[[allowed[exit] for exit in plan] for plan in space.plans(allowed)],
        endings=[allowed[exit] for exit in space.endings(list(allowed))],
        substitute=None
        if reference in allowed
        else allowed[_references(job, scores, precision)[0]],
    )


def _worth(job: Job, panel: Panel, reference: Scored) -> float:
    """Of all the job's images, if they are like the panel's."""
    growth = len(job.split.pictures) / len(panel.split.pictures)
    return LossMeter(panel.evidence(reference)).worth * growth


def exit_costs(job: Job, exits: Sequence[Exit]) -> dict[Exit, Cost]:
    """A head has a row of weights for each class, or for each image that it stores."""
    labels = job.split.labels[job.split.labels != UNKNOWN]
    rows = len(labels if HEADS[job.request.head].stores_images else set(labels))
    profile = job.profile or time_exits(job.networks, exits, rows, job.device)
    return {exit: cost_of(profile, exit, rows) for exit in exits}


def screen(job: Job, panel: Panel) -> Scores:
    """Score the reference's lane, and then the other lanes that could help."""
    scores: dict[Exit, Scored] = {}

    def score(exits: Sequence[Exit], precision: str) -> float:
        """Add exits to `scores`, and return the best accuracy among them."""
        exits = [exit.in_precision(precision) for exit in exits]
        new = [exit for exit in exits if exit not in scores]
        scores.update(panel.score(LS_SVM, dict.fromkeys(new, (SCREENING_PENALTY,))))
        return max((scores[exit].accuracy for exit in exits), default=0)

    space, (backbone,) = space_of(job), job.backbones
    score(space.main_lane(backbone), "fp32")
    worth = _worth(job, panel, scores[_references(job, scores)[0]])
    has_choice = are_enough(worth, job.request.alpha, RISK)
    others = space.other_lanes(backbone) if has_choice or not space.is_searched else []
    convertible = space.convertible([*space.main_lane(backbone), *others])
    if job.request.precision != "auto":
        score(convertible, job.request.precision)
        return scores
    if has_choice and convertible and (fast := _faster_precision(job)):
        lane = [exit for exit in convertible if exit.lane == convertible[0].lane]
        try:
            score(convertible, fast)
            if score(lane, "fp32") - score(lane, fast) <= _HARMLESS_LOSS:
                return scores
        except NonFiniteFeatures:
            log.info("The backbone overflows in %s, so it stays in FP32.", fast.upper())
    score(others, "fp32")
    return scores


def _faster_precision(job: Job) -> str | None:
    """INT8 on a CPU and FP16 on a GPU, if this backbone does run faster in it."""
    fast, (backbone,) = FAST_PRECISION[job.device.kind], job.backbones
    ends = [whole(Lane.native(backbone, each), job.request.pooling) for each in ("fp32", fast)]
    profile = job.profile or time_exits(job.networks, ends, 2, job.device)
    slow_time, fast_time = (sum(cost_of(profile, exit, 2)) for exit in ends)
    log.info(
        "%s runs the backbone at %.1f times the speed of FP32.", fast.upper(), slow_time / fast_time
    )
    return fast if slow_time > _LEAST_SPEED_UP * fast_time else None


def _references(job: Job, scores: Scores, precision: str = "fp32") -> list[Exit]:
    """The exits that could be the reference, the most accurate first."""
    space = space_of(job)
    main = [x.in_precision(precision) for each in job.backbones for x in space.main_lane(each)]
    scored = [exit for exit in space.references(main) if exit in scores]
    return sorted(scored, key=lambda exit: (-scores[exit].accuracy, scores[exit].misfit))
