"""Choose the plan: screen many exits cheaply, then settle the few that matter on every image."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from offramp_calibrate.classifiers import HEADS, LS_SVM
from offramp_calibrate.evidence import RISK, UNKNOWN
from offramp_calibrate.heads import PENALTIES, SCREENING_PENALTY
from offramp_calibrate.losses import LossMeter, are_enough
from offramp_calibrate.planning import Planner, Space
from offramp_calibrate.plans import Candidate
from offramp_calibrate.rules import rule_named
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.features import NonFiniteFeatures
from offramp_export.plan.candidates import (
    faster_precision,
    in_precisions,
    other_lanes,
    reference_lane,
)
from offramp_export.plan.costs import Cost, cost_of, time_exits
from offramp_export.plan.jobs import Choice, Job
from offramp_export.plan.panel import Panel, Scored, screening_rows

log = logging.getLogger(__name__)

_SCREENING_IMAGES = 3200
_FINAL_REFERENCES = 3
_REFUSING_DEPTH = 0.8
_HARMLESS_LOSS = 0.02  # past this, FP32 is screened at every size beside the fast precision

Scores = Mapping[Exit, Scored]


def choose_fastest(job: Job) -> Choice:
    rows = screening_rows(job.labels, _SCREENING_IMAGES, job.options.seed)
    panel = Panel(job, rows, _reference_lane(job))
    scores = screen(job, panel)
    costs = exit_costs(job, list(scores))
    screened = {exit: (scored.accuracy, costs[exit]) for exit, scored in scores.items()}
    leading = _references(job, scores)[:_FINAL_REFERENCES]
    tuned = panel.score(LS_SVM, dict.fromkeys(leading, PENALTIES))
    reference = _references(job, tuned)[0]

    candidates = {exit: Candidate(exit.lane, exit.cut.position, *costs[exit]) for exit in scores}
    exit_of = {candidate: exit for exit, candidate in candidates.items()}
    space = _space(job, candidates, reference, scores)
    planner = Planner(space, rule_named(job.options.parts.rule), job.options.alpha)
    proposed = planner.propose(
        panel.evidence(tuned[reference]),
        {candidates[exit]: scored.scores for exit, scored in {**scores, **tuned}.items()},
        _worth(job, panel, tuned[reference]),
    )

    finalists = [exit_of[each] for plan in proposed for each in (*plan.exits, plan.reference)]
    tuned |= panel.score(LS_SVM, {exit: PENALTIES for exit in finalists if exit not in tuned})
    penalties = {exit: tuned[exit].penalty for exit in [reference, *finalists]}
    is_sample = len(rows) < len(job.pictures)
    if is_sample:
        panel = Panel(job, range(len(job.pictures)), penalties)
    # Other heads are too slow to screen with, so they take over the exits and their penalties.
    if is_sample or job.options.parts.head != LS_SVM:
        tuned = panel.score(job.options.parts.head, {x: [each] for x, each in penalties.items()})
    plan, evidence = planner.settle(
        proposed,
        panel.evidence(tuned[reference]),
        {candidates[exit]: scored.scores for exit, scored in tuned.items()},
    )
    return Choice(
        [exit_of[each] for each in plan.exits],
        plan.blends,
        exit_of[plan.reference],
        penalties,
        evidence,
        panel.counted,
        panel.trainer,
        panel.classes,
        screened,
    )


def _space(
    job: Job, candidates: Mapping[Exit, Candidate], reference: Exit, scores: Scores
) -> Space:
    precision = job.options.parts.precision
    allowed = {
        exit: candidate
        for exit, candidate in candidates.items()
        if precision in ("auto", exit.precision) or job.classifier
    }
    return Space(
        list(allowed.values()),
        candidates[reference],
        named=list(_in_every_precision(job.named, allowed)) if job.named else [],
        endings=[candidate for exit, candidate in allowed.items() if _may_end(job, exit)],
        substitute=None
        if reference in allowed
        else allowed[_references(job, scores, precision)[0]],
    )


def _worth(job: Job, panel: Panel, reference: Scored) -> float:
    """Of all the job's images, if they are like the panel's."""
    return LossMeter(panel.evidence(reference)).worth * len(job.pictures) / len(panel.pictures)


def exit_costs(job: Job, exits: Sequence[Exit]) -> dict[Exit, Cost]:
    """A head has a row of weights for each class, or for each image that it stores."""
    labels = job.labels[job.labels != UNKNOWN]
    rows = len(labels if HEADS[job.options.parts.head].stores_images else set(labels))
    profile = job.profile or time_exits(job.extractor, exits, rows, job.device)
    return {exit: cost_of(profile, job.extractor, exit, rows) for exit in exits}


def screen(job: Job, panel: Panel) -> Scores:
    """Score the reference's lane, and then the other lanes that could help."""
    scores: dict[Exit, Scored] = {}

    def score(exits: Sequence[Exit], precision: str) -> float:
        """Add exits to `scores`, and return the best accuracy among them."""
        exits = in_precisions(exits, [precision])
        new = [exit for exit in exits if exit not in scores]
        scores.update(panel.score(LS_SVM, dict.fromkeys(new, (SCREENING_PENALTY,))))
        return max((scores[exit].accuracy for exit in exits), default=0)

    score(_reference_lane(job), "fp32")
    worth = _worth(job, panel, scores[_references(job, scores)[0]])
    has_choice = are_enough(worth, job.options.alpha, RISK)
    others = other_lanes(job.extractor.backbone, job.named, job.options.min_size)
    others = others if has_choice or job.named else []
    convertible = [*_reference_lane(job), *others]
    if job.classifier:  # it stays as it is, and so do the exits that were named on the way to it
        convertible = others if job.named else [*others, *_reference_lane(job)[:-1]]

    if job.options.parts.precision != "auto":
        score(convertible, job.options.parts.precision)
        return scores
    if (
        has_choice
        and convertible
        and (fast := faster_precision(job.extractor, job.device, job.profile))
    ):
        lane = [exit for exit in convertible if exit.size == convertible[0].size]
        try:
            score(convertible, fast)
            if score(lane, "fp32") - score(lane, fast) <= _HARMLESS_LOSS:
                return scores
        except NonFiniteFeatures:
            log.info("The backbone overflows in %s, so it stays in FP32.", fast.upper())
    score(others, "fp32")
    return scores


def _references(job: Job, scores: Scores, precision: str = "fp32") -> list[Exit]:
    """The exits that could be the reference, the most accurate first."""
    if job.classifier:
        return [job.classifier]
    exits = in_precisions(job.named[-1:] or _reference_lane(job), [precision])
    scored = [exit for exit in exits if exit in scores and _may_end(job, exit)]
    return sorted(scored, key=lambda exit: (-scores[exit].accuracy, scores[exit].misfit))


def _may_end(job: Job, exit: Exit) -> bool:
    if job.classifier:  # only it knows the classes that the images never showed
        return exit == job.classifier
    if job.options.refused_share and not job.named:  # a shallow exit can be blind to strangers
        return exit.size == job.extractor.backbone.size and exit.cut.work >= _REFUSING_DEPTH
    return True


def _in_every_precision(
    named: Sequence[Exit], allowed: Mapping[Exit, Candidate]
) -> Iterator[list[Candidate]]:
    sizes = sorted({exit.size for exit in named})
    for precisions in product(sorted({exit.precision for exit in allowed}), repeat=len(sizes)):
        plan = [replace(exit, precision=precisions[sizes.index(exit.size)]) for exit in named]
        if all(exit in allowed for exit in plan):
            yield [allowed[exit] for exit in plan]


def _reference_lane(job: Job) -> list[Exit]:
    return reference_lane(job.extractor.backbone, job.named, job.classifier)
