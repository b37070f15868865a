"""Check a finished chain against the heads that it was made from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offramp.cascade import stages_to_run
from offramp.devices.choosing import Device
from offramp.errors import ModelError
from offramp.model import Model
from offramp_calibrate.evidence import UNKNOWN, Floats, Outcomes, route

_AGREEMENT = 1 / 3  # of a stage's tolerance for other machines
_DRIFT = 0.05  # of a confidence, whose unit need not be that of the scores


def check_against_heads(
    folder: Path,
    device: Device,
    images: list[NDArray[np.uint8]],
    expected: Sequence[Floats],
    outcomes: Sequence[Outcomes],
) -> None:
    """Reopen a folder as a user would. `expected` holds scikit-learn's scores at each exit."""
    model = Model(folder, replace(device, compiles=True))
    by_batch = [list(model.every_stage(each)) for each in batched(images, model.device.batch_size)]
    thresholds = [math.inf if each.threshold is None else each.threshold for each in model.stages]
    thresholds[-1] = stages_to_run(model.stages)[-1][2]
    clear, deciding = np.ones(len(images), bool), list(outcomes)
    for index, (stage, outcome) in enumerate(zip(model.stages, outcomes, strict=True)):
        errors = np.vstack([outputs[index].scores for outputs in by_batch]) - expected[index]
        confidence = np.concatenate([outputs[index].confidence for outputs in by_batch])
        drift = np.abs(confidence - outcome.confidence)
        if not (
            np.sqrt(np.mean(errors**2)) <= _AGREEMENT * stage.known_tolerance
            and np.median(drift - _DRIFT * np.abs(confidence)) <= stage.known_tolerance
        ):
            raise ModelError(
                f"Stage {stage.stage} does not reproduce its head on {device.kind}. "
                "Nothing was saved."
            )
        if stage.leans:
            outcome = deciding[index] = Outcomes.of(
                expected[index] + np.array(stage.leans), "margin"
            )
        margin_drift = 2 * np.abs(errors).max(axis=1)
        # With leans, the confidence is the margin, and so drifts as the scores do.
        doubt = 2 * drift + (margin_drift if stage.leans else 0)
        clear &= np.abs(outcome.confidence - thresholds[index]) > doubt + 1e-4
        clear &= outcome.scores[:, 0] - outcome.scores[:, 1] > margin_drift + 1e-4

    leaves, answers = route(deciding, thresholds)
    for row, prediction in enumerate(model.predict_decoded(images)):
        wanted = (None if answers[row] == UNKNOWN else model.classes[answers[row]], leaves[row] + 1)
        if clear[row] and (prediction.label, prediction.exit) != wanted:
            raise ModelError(
                "The runtime's answers differ from the calibrator's. Nothing was saved."
            )
