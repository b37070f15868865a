"""Measure a finished chain, and check it against the heads that it was made from."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.cascade import Cascade, stages_to_run
from offramp.devices.choosing import Device
from offramp.devices.executors import Executor, Row, Scores, StageOutput
from offramp.devices.timing import Steps
from offramp.errors import ModelError
from offramp.format.metadata import StageInfo, known_image
from offramp.images.decoding import batched
from offramp.model import Model
from offramp_calibrate.evidence import UNKNOWN, Floats, Outcomes, route

_REHEARSAL_IMAGES = 40
_AGREEMENT = 1 / 3  # of a stage's tolerance for other machines
_DRIFT = 0.05  # of a confidence, whose unit need not be that of the scores


class _Rehearsal:
    """An executor whose images leave at the rates measured out of fold.

    The heads have seen every image at hand, so on those the chain would look too fast.
    """

    def __init__(self, executor: Executor, stages: Sequence[StageInfo]) -> None:
        self._executor, self.patience = executor, executor.patience
        reaching = np.cumsum([stage.share for stage in stages][::-1])[::-1]
        self._rates = [
            stage.share / (all or 1) for stage, all in zip(stages, reaching, strict=True)
        ]
        self._arrived = [0] * len(stages)

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> Any:
        return self._executor.upload(images)

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        counts = self._arrived[stage] + np.arange(len(rows) + 1)
        self._arrived[stage] += len(rows)
        leaves = np.diff(np.round(counts * self._rates[stage])) > 0
        confidence = np.where(leaves, np.float32(np.inf), np.finfo(np.float32).min)
        return self._executor.run(stage, rows, earlier)._replace(confidence=confidence)


def rehearsal(executor: Executor, stages: Sequence[StageInfo], device: Device) -> tuple[Steps, int]:
    """The real cascade loop on a stream with the expected exit shares, and the stream's length."""
    image = known_image(stages[0].preprocessing.size)
    count = max(_REHEARSAL_IMAGES, executor.patience * device.batch_size)
    batches = [dict(batch) for batch in batched(enumerate([image] * count), device.batch_size)]

    def stream() -> Iterator[object]:
        yield list(Cascade(_Rehearsal(executor, stages), stages, device.batch_size).run(batches))

    return stream, count


def check_against_heads(
    folder: Path,
    device: Device,
    images: list[NDArray[np.uint8]],
    expected: Sequence[Floats],
    outcomes: Sequence[Outcomes],
) -> None:
    """Reopen a folder as a user would. `expected` holds scikit-learn's scores at each exit."""
    model = Model(folder, device)
    by_batch = [list(model.every_stage(each)) for each in batched(images, model.device.batch_size)]
    thresholds = [math.inf if each.threshold is None else each.threshold for each in model.stages]
    thresholds[-1] = stages_to_run(model.stages)[-1][2]
    clear = np.ones(len(images), bool)
    for index, (stage, outcome) in enumerate(zip(model.stages, outcomes, strict=True)):
        errors = np.vstack([outputs[index].scores for outputs in by_batch]) - expected[index]
        confidence = np.concatenate([outputs[index].confidence for outputs in by_batch])
        drift = np.abs(confidence - outcome.confidence)
        if not (
            np.sqrt(np.mean(errors**2)) <= _AGREEMENT * stage.known_tolerance
            and np.median(drift - _DRIFT * np.abs(confidence)) <= stage.known_tolerance
        ):
            raise ModelError(f"Stage {stage.stage} does not reproduce its head. Nothing was saved.")
        clear &= np.abs(outcome.confidence - thresholds[index]) > 2 * drift + 1e-4
        clear &= outcome.scores[:, 0] - outcome.scores[:, 1] > 2 * np.abs(errors).max(axis=1) + 1e-4

    leaves, answers = route(outcomes, thresholds)
    for row, prediction in enumerate(model.predict_many(images)):
        wanted = (None if answers[row] == UNKNOWN else model.classes[answers[row]], leaves[row] + 1)
        if clear[row] and (prediction.label, prediction.exit) != wanted:
            raise ModelError(
                "The runtime's answers differ from the calibrator's. Nothing was saved."
            )
