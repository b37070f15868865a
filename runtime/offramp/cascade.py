"""The prediction procedure: Fig. 2 of Savchenko (2020), for streams of batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offramp.devices.executors import Executor, Row
from offramp.errors import ModelError
from offramp.format.metadata import StageInfo
from offramp.images.decoding import collect
from offramp.predictions import leaned

Batch = Mapping[int, NDArray[np.uint8]]
"""Decoded images, by any numbers that the caller wants back with the answers."""


class Answer(NamedTuple):
    ticket: int
    stage: int  # from 0
    scores: NDArray[np.float32]  # before any lean
    rejected: bool = False  # it passed no threshold, not even the last


class _Waiting(NamedTuple):
    ticket: int
    image: Row  # None once no later stage starts from it
    activation: Row = None  # this and the scores are from the stage before
    scores: Any = None


class Cascade:
    def __init__(self, executor: Executor, stages: Sequence[StageInfo], batch_size: int) -> None:
        self._executor = executor
        self._batch_size = batch_size
        self._route, self._leans = stages_to_run(stages), [stage.leans for stage in stages]
        self._restarts = [from_image for _, from_image, _ in self._route]

    def run(self, batches: Iterable[Batch]) -> Iterator[Answer]:
        """Yield each image's answer as it leaves, which is not in the order of arrival."""
        queues: list[list[_Waiting]] = [[] for _ in self._route]
        uploaded = collect(map(self._upload, batches), ahead=1 + self._executor.uploads_ahead)
        for count, arrivals in enumerate(uploaded, 1):
            queues[0] += arrivals
            out_of_patience = count % self._executor.patience == 0
            yield from self._advance(queues, 1 if out_of_patience else self._batch_size)
        yield from self._advance(queues, 1)

    def _upload(self, batch: Batch) -> Callable[[], Iterable[_Waiting]]:
        rows = self._executor.upload(list(batch.values())) if batch else ()
        # A spent generator holds nothing, so the device can free each row as it leaves.
        return lambda: (_Waiting(*each) for each in zip(batch, rows, strict=True))

    def _advance(self, queues: list[list[_Waiting]], fewest: int) -> Iterator[Answer]:
        """Run, in order, each stage that has at least `fewest` images waiting."""
        for step, queue in enumerate(queues):
            while len(queue) >= fewest:
                answers = self._run_stage(step, queue[: self._batch_size], queues)
                del queue[: self._batch_size]
                yield from answers

    def _run_stage(
        self, step: int, group: list[_Waiting], queues: list[list[_Waiting]]
    ) -> list[Answer]:
        """Survivors join the next queue, holding only the rows that a later stage reads."""
        (stage, from_image, threshold), later = self._route[step], self._restarts[step + 1 :]
        rows = [waiting.image if from_image else waiting.activation for waiting in group]
        earlier = [waiting.scores for waiting in group]
        scores, confidence, activation = self._executor.run(stage, rows, earlier)
        if not np.isfinite(scores).all():
            raise ModelError(f"Stage {stage + 1} gave a score that is not a finite number.")
        _, confidence = leaned(scores, confidence, self._leans[stage])
        answers = []
        for row, (waiting, value) in enumerate(zip(group, confidence.tolist(), strict=True)):
            passes = value > threshold  # Eq. 3
            if passes or not later:
                answers.append(Answer(waiting.ticket, stage, scores[row], not passes))
            else:
                image = waiting.image if any(later) else None
                handed = None if later[0] else activation[row]
                queues[step + 1].append(_Waiting(waiting.ticket, image, handed, scores[row]))
        return answers


def stages_to_run(stages: Sequence[StageInfo]) -> list[tuple[int, bool, float]]:
    """Each stage worth running, with its threshold: those that can answer, or feed one that can."""
    last = stages[-1]
    refusal = last.threshold if last.threshold is not None and last.rejects else -math.inf
    route = [(len(stages) - 1, last.from_image, refusal)]
    for index, stage in reversed(list(enumerate(stages[:-1]))):
        following = stages[index + 1]
        feeds_next = route[0][0] == index + 1 and (following.blends or not following.from_image)
        if stage.threshold is not None or feeds_next:
            threshold = math.inf if stage.threshold is None else stage.threshold
            route.insert(0, (index, stage.from_image, threshold))
    return route
