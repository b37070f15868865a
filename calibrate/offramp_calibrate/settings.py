"""From evidence and alpha to the numbers in each stage's metadata."""

import logging
import math
import uuid
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from offramp.errors import UsageError
from offramp.metadata import StageInfo
from offramp_calibrate.evidence import UNKNOWN, Evidence, Integers, route, shares
from offramp_calibrate.probabilities import fit_temperature, top_probability
from offramp_calibrate.promise import Promise, images_needed
from offramp_calibrate.rules import RULES

log = logging.getLogger(__name__)

_FEWEST_FOR_TEMPERATURE = 30


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise UsageError(f"alpha is a share between 0 and 1 (0.01 is one point), not {alpha}.")


def find_thresholds(evidence: Evidence, rule: str, alpha: float) -> list[float]:
    """The rule's thresholds, raised if they clearly fail on the images collected since the export.

    Otherwise the older images would outvote a change in the data.
    """
    thresholds = RULES[rule].thresholds(evidence, alpha)
    collected = evidence.reference == UNKNOWN
    if not RULES[rule].promises or not collected.any():
        return thresholds
    recent = evidence.against_last_exit(collected)
    left = alpha - max(0, Promise(evidence).own_loss)
    if not Promise(recent).is_broken(recent.exits[:-1], thresholds, left):
        return thresholds
    return list(map(max, thresholds, RULES[rule].thresholds(recent, left)))


def calibrated(
    stages: Sequence[StageInfo], evidence: Evidence, alpha: float
) -> tuple[StageInfo, ...]:
    """The stages with new thresholds and temperatures, under a new id."""
    thresholds = find_thresholds(evidence, stages[0].rule, alpha)
    leaves, answers = route(evidence.exits, thresholds)
    loss, _ = Promise(evidence).loss(evidence.exits[:-1], thresholds)
    labelled, export_id, result = evidence.labels != UNKNOWN, uuid.uuid4().hex, []
    for index, (stage, threshold) in enumerate(zip(stages, [*thresholds, math.inf], strict=True)):
        right = (evidence.exits[index].answers == evidence.labels)[labelled & (leaves == index)]
        result.append(
            replace(
                stage,
                export_id=export_id,
                alpha=alpha,
                estimated_accuracy=float(np.mean((answers == evidence.labels)[labelled])),
                estimated_loss=loss,
                threshold=None if threshold == math.inf else threshold,
                temperature=_temperature(evidence, leaves, index, stage),
                share=float(shares(leaves, len(stages))[index]),
                accuracy=float(right.mean()) if len(right) else None,
            )
        )
    return tuple(result)


def explain_shortage(evidence: Evidence, exits: int, alpha: float) -> None:
    """Say what it would take, if there are too few images for so many exits."""
    have, need = Promise(evidence).images, images_needed(exits, alpha)
    if have + 1e-6 >= need:
        return
    count = len(evidence.labels)
    worth = "" if round(have) == count else f", worth {have:.0f} given duplicates and rare classes"
    looser = math.ceil(1000 * exits / (have + 1) - 1e-6) / 1000
    log.warning(
        "Too few images for an early exit: %d exits at alpha %g need %d, and there are %d%s. "
        "Add about %d more distinct images (--unlabelled ones count)%s.",
        *(exits, alpha, need, count, worth),
        math.ceil(len(set(evidence.groups)) * (need / have - 1) - 1e-6),
        f", or use --alpha {looser:g}" if looser < 1 else "",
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
