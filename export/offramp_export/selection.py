"""Choose the plan: screen many exits cheaply, then settle the few that matter on every image."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product

from offramp_calibrate.classifiers import HEADS, LS_SVM
from offramp_calibrate.evidence import UNKNOWN, Outcomes
from offramp_calibrate.heads import PENALTIES, SCREENING_PENALTY
from offramp_calibrate.planning import Candidate, Planner, in_chain
from offramp_calibrate.promise import Promise, images_needed
from offramp_calibrate.rules import rule_named
from offramp_export.candidates import faster_precision, in_precisions, other_lanes, reference_lane
from offramp_export.costs import Cost, cost_of, time_exits
from offramp_export.exits import Exit
from offramp_export.features import NonFiniteFeatures
from offramp_export.jobs import Choice, Job
from offramp_export.panel import Panel, Scored, screening_rows

log = logging.getLogger(__name__)

_SCREENING_IMAGES = 3200
_FINAL_PLANS, _FINAL_REFERENCES = 8, 3
_REFUSING_DEPTH = 0.8
_HARMLESS_LOSS = 0.02  # past this, FP32 is screened at every size beside the fast precision

Scores = Mapping[Exit, Scored]


def choose_fastest(job: Job) -> Choice:
    rows = screening_rows(job.labels, _SCREENING_IMAGES, job.options.seed)
    panel = Panel(job, rows, _reference_lane(job))
    scores = _screen(job, panel)
    costs = _costs(job, list(scores))
    screened = {exit: (scored.accuracy, costs[exit]) for exit, scored in scores.items()}

    leading = islice(_choices(job, panel, scores, costs), _FINAL_PLANS)
    finalists = [exit for choice in leading for exit in choice.exits]
    finalists += [*_references(job, scores)[:_FINAL_REFERENCES], *_fallback(job, scores)]
    scores = panel.score(LS_SVM, dict.fromkeys(finalists, PENALTIES))
    if len(rows) < len(job.pictures):
        panel = Panel(job, range(len(job.pictures)), finalists)
        scores = panel.score(LS_SVM, _own_penalties(scores, finalists))
    best = next(_choices(job, panel, scores, costs))

    if job.options.parts.head != LS_SVM:
        # Other heads are too slow to screen with, so they take over the exits and their penalties.
        finalists = [
            *best.exits,
            best.reference,
            _references(job, scores)[0],
            *_fallback(job, scores),
        ]
        scores = panel.score(job.options.parts.head, _own_penalties(scores, finalists))
        best = next(_choices(job, panel, scores, costs, job.options.parts.head))
    if job.holds_back:
        best = _tested_on(panel.held_back(), job, best)
    return replace(best, screened=screened)


def _tested_on(panel: Panel, job: Job, choice: Choice) -> Choice:
    """The same plan, with its evidence from another panel."""
    parts = job.options.parts
    scored = panel.score(parts.head, {exit: [choice.penalties[exit]] for exit in choice.exits})
    scores = in_chain([scored[exit].scores for exit in choice.exits], choice.blends)
    outcomes = [Outcomes.of(each, rule_named(parts.rule).confidence) for each in scores]
    evidence = panel.evidence(scored[choice.reference]).with_exits(outcomes, True)
    return replace(choice, evidence=evidence, rows=panel.counted)


def _costs(job: Job, exits: Sequence[Exit]) -> dict[Exit, Cost]:
    """A head has a row of weights for each class, or for each image that it stores."""
    labels = job.labels[job.labels != UNKNOWN]
    rows = len(labels if HEADS[job.options.parts.head].stores_images else set(labels))
    profile = job.profile or time_exits(job.extractor, exits, rows, job.device)
    return {exit: cost_of(profile, job.extractor, exit, rows) for exit in exits}


def _screen(job: Job, panel: Panel) -> Scores:
    """Score the reference's lane, and then the other lanes that could help."""
    scores: dict[Exit, Scored] = {}

    def score(exits: Sequence[Exit], precision: str) -> float:
        """Add exits to `scores`, and return the best accuracy among them."""
        exits = in_precisions(exits, [precision])
        new = [exit for exit in exits if exit not in scores]
        scores.update(panel.score(LS_SVM, dict.fromkeys(new, (SCREENING_PENALTY,))))
        return max((scores[exit].accuracy for exit in exits), default=0)

    score(_reference_lane(job), "fp32")
    images = Promise(panel.evidence(scores[_references(job, scores)[0]])).images
    has_more = len(panel.pictures) < len(job.pictures)
    has_choice = has_more or images + 1e-6 >= images_needed(2, job.options.alpha)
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


def _choices(
    job: Job, panel: Panel, scores: Scores, costs: Mapping[Exit, Cost], head: str = LS_SVM
) -> Iterator[Choice]:
    """Plans that keep the promise, fastest first.

    If a precision was demanded and none does, the reference is taken in that precision.
    """
    parts = job.options.parts
    # A threshold that the user gave for their head means nothing on another's scores.
    rule = parts.rule if head == parts.head else parts.rule.partition("=")[0]
    candidates = {
        e: Candidate(
            e.size,
            e.cut.position,
            e.precision,
            s.scores,
            *costs[e],
            e == job.classifier,
            _may_end(job, e),
        )
        for e, s in scores.items()
    }
    exit_of = {candidate: exit for exit, candidate in candidates.items()}
    allowed = {
        exit: candidate
        for exit, candidate in candidates.items()
        if parts.precision in ("auto", exit.precision) or job.classifier
    }
    penalties = {exit: scored.penalty for exit, scored in scores.items()}
    for reference in [_references(job, scores)[0], *_references(job, scores, parts.precision)[:1]]:
        evidence = panel.evidence(scores[reference])
        planner = Planner(
            evidence, candidates[reference], rule, job.options.alpha, vets=not job.named
        )
        if job.named:
            plans = planner.rank(_in_every_precision(job.named, allowed))
        else:
            plans = planner.search(list(allowed.values()))
        for plan in plans:
            exits, evidence = [exit_of[each] for each in plan.exits], planner.evidence(plan)
            yield Choice(
                exits,
                plan.blends,
                reference,
                penalties,
                evidence,
                panel.counted,
                panel.trainer,
                panel.classes,
            )
        if plans:
            return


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


def _fallback(job: Job, scores: Scores) -> list[Exit]:
    """Closer scoring may rule out every plan found so far; with these, one is always left."""
    demanded = _references(job, scores, job.options.parts.precision)[:1]
    return demanded + _reference_lane(job) if job.named else demanded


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


def _own_penalties(scores: Scores, exits: Sequence[Exit]) -> dict[Exit, Sequence[float]]:
    return {exit: [scores[exit].penalty] for exit in exits}
