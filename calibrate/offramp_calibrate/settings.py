"""From evidence and alpha to the numbers in each stage's metadata."""

import logging
import math
import uuid
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from offramp.errors import UsageError
from offramp.format.metadata import FORMAT_VERSION, Floor, StageInfo
from offramp_calibrate.advice import advise
from offramp_calibrate.auditing import usual_in
from offramp_calibrate.classifiers import HEADS
from offramp_calibrate.evaluation import class_accuracies
from offramp_calibrate.evidence import UNKNOWN, Evidence, Integers, route, shares
from offramp_calibrate.familiarity import refusal_threshold
from offramp_calibrate.floors import with_figures, with_floors
from offramp_calibrate.probabilities import fit_temperature, top_probability
from offramp_calibrate.promise import Promise
from offramp_calibrate.record import Record
from offramp_calibrate.rules import rule_named

log = logging.getLogger(__name__)

_FEWEST_FOR_TEMPERATURE = 30
_MANY_REJECTED = 0.2
_ROUNDING = 1e-5  # more than float32 moves a sum of vote shares, and less than any vote


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise UsageError(f"alpha is a share between 0 and 1 (0.01 is one point), not {alpha}.")


def model_thresholds(evidence: Evidence, stage: StageInfo, alpha: float) -> list[float]:
    """Those of the early exits of a model with that stage and, if it rejects, of the last."""
    thresholds = rule_named(stage.rule).thresholds(evidence, alpha)
    if stage.reject_share is not None:
        known = evidence.exits[-1].confidence[evidence.labels != UNKNOWN]
        thresholds.append(refusal_threshold(known, stage.reject_share))
    elif stage.rejects:
        thresholds.append(rule_named(stage.rule).find(evidence, alpha)[-1])
    # Many images have the very count of votes that set a threshold, and none may pass by rounding.
    is_share_of_votes = 0 < HEADS[stage.origin.head].vote < 1
    return [threshold + _ROUNDING * is_share_of_votes for threshold in thresholds]


def with_thresholds(stages: Sequence[StageInfo], thresholds: Sequence[float]) -> list[StageInfo]:
    return [
        replace(stage, threshold=threshold if math.isfinite(threshold) else None)
        for stage, threshold in zip(stages, [*thresholds, math.inf], strict=False)
    ]


def check_floors_apply(rule_name: str, rejects: bool, mimics_classifier: bool) -> None:
    if mimics_classifier:
        raise UsageError("--min-recall needs images that are labelled with the model's classes.")
    if rejects or not rule_named(rule_name).promises:
        raise UsageError("--min-recall goes with the default rule, and not with --reject.")


def calibrated(
    stages: Sequence[StageInfo], record: Record, alpha: float, floors: Sequence[Floor]
) -> tuple[StageInfo, ...]:
    """The stages with new thresholds and temperatures, under a new id."""
    raw, classes = record.evidence, stages[0].classes
    evidence, leans = with_floors(raw, floors, classes)
    thresholds = model_thresholds(evidence, stages[0], alpha)
    leaves, answers = route(evidence.exits, thresholds)
    rule = rule_named(stages[0].rule)
    promise = Promise(evidence, alpha, rule.forgives)
    early = thresholds[: len(stages) - 1]
    loss = promise.loss(early)
    halves = stages[0].origin.method == "paper"
    advice = advise(promise, early, stages[0].classes, halves) if rule.promises else None
    labelled, export_id, result = evidence.labels != UNKNOWN, uuid.uuid4().hex, []
    answered_at = np.where(answers == UNKNOWN, UNKNOWN, leaves)
    recalls = class_accuracies(evidence.labels[labelled], answers[labelled])
    unleaned, usual = (
        raw.exits[-1].answers,
        usual_in(record, evidence, leaves, answers, len(classes)),
    )
    floors = [with_figures(each, classes, evidence.labels, answers, unleaned) for each in floors]
    for index, stage in enumerate(with_thresholds(stages, thresholds)):
        right = (answers == evidence.labels)[labelled & (answered_at == index)]
        result.append(
            replace(
                stage,
                format_version=FORMAT_VERSION if floors else stage.format_version,
                export_id=export_id,
                estimated_recalls=tuple(map(recalls.get, range(len(classes)))),
                floors=tuple(floors),
                leans=leans[index],
                usual=None if index else usual,
                alpha=alpha,
                estimated_accuracy=float(np.mean((answers == evidence.labels)[labelled])),
                estimated_loss=loss.estimate,
                loss_bound=loss.bound if rule.promises else None,
                advice=advice,
                estimated_rejected=float(np.mean(answers[labelled] == UNKNOWN)),
                temperature=_temperature(raw, answered_at, index, stage),
                share=float(shares(leaves, len(stages))[index]),
                accuracy=float(right.mean()) if len(right) else None,
            )
        )
    return tuple(result)


def explain_limits(stage: StageInfo) -> None:
    """Say where too few images limit a model, or a rule that promises nothing came out badly."""
    if stage.advice:
        log.warning("%s", stage.advice)
    if not rule_named(stage.rule).promises and stage.estimated_loss > stage.alpha:
        log.warning(
            "The rule %s does not bound the loss, and here it is %.1f points, more than alpha.",
            *(stage.rule, 100 * stage.estimated_loss),
        )
    if stage.reject_share is None and stage.estimated_rejected > _MANY_REJECTED:
        log.warning(
            "This rule rejects %.0f%% of your own images. --reject-share sets that share instead.",
            100 * stage.estimated_rejected,
        )


def _temperature(evidence: Evidence, leaves: Integers, index: int, stage: StageInfo) -> float:
    """Fitted on the images that leave at the exit, since they are the ones that it answers."""
    exit, class_count = evidence.exits[index], len(stage.classes)
    right = (exit.answers == evidence.labels).astype(np.float64)
    if evidence.mimics_classifier:
        # Without labels, the classifier's own probability is all that is known of being right.
        if index == stage.stage_count - 1:
            return 1.0
        right *= top_probability(evidence.exits[-1], class_count, 1.0)
    labelled = evidence.labels != UNKNOWN
    choices = (labelled & (leaves == index), labelled & (leaves >= index))
    rows = next((rows for rows in choices if rows.sum() >= _FEWEST_FOR_TEMPERATURE), labelled)
    return fit_temperature(exit, class_count, right, rows)
