"""Time whole plans as they will run: the real cascade loop, with images that leave as expected.

The heads have seen every image at hand, so on those a chain would look too fast.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from offramp.cascade import Cascade
from offramp.devices.choosing import Device
from offramp.devices.executors import (
    Executor,
    Row,
    Scores,
    StageOutput,
    open_executor,
    run_every_stage,
)
from offramp.devices.timing import Steps
from offramp.format.metadata import known_image
from offramp_export.graph.image_input import Size
from offramp_export.lanes.exits import Exit, from_image
from offramp_export.lanes.slicing import stretches
from offramp_export.plan.costs import blank_ending, head_rows, saved
from offramp_export.plan.job import Job

_MOST_IMAGES, _BATCHES_AT_THE_END = 100, 20


class Route(NamedTuple):
    exits: Sequence[Exit]
    shares: Sequence[float]  # of the images that leave at each

    def on(self, executor: Executor, stages: Sequence[int]) -> Rehearsal:
        return Rehearsal(executor, stages, from_image(self.exits), self.shares)


class Rehearsal:
    """An executor for one route, on some of another executor's stages."""

    def __init__(
        self, executor: Executor, stages: Sequence[int], restarts: Sequence[bool],
        shares: Sequence[float],
    ) -> None:  # fmt: skip
        self._executor, self._stages = executor, stages
        self.patience, self.uploads_ahead = executor.patience, executor.uploads_ahead
        self._restarts, self._arrived, self._last_share = restarts, [0] * len(stages), shares[-1]
        self._rates = np.divide(shares, np.cumsum(shares[::-1])[::-1].clip(1e-9))

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> Sequence[Row]:
        return self._executor.upload(images)

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        before, rate = self._arrived[stage], float(self._rates[stage])
        self._arrived[stage] += len(rows)
        leaves = [
            round((x + 1) * rate) > round(x * rate) for x in range(before, before + len(rows))
        ]
        scores, _, activation = self._executor.run(self._stages[stage], rows, earlier)
        return StageOutput(np.zeros_like(scores), np.array(leaves, np.float32), activation)

    def slowest_path(self, size: Size, device: Device) -> Steps:
        """A batch through every stage, with a step for each."""
        return partial(
            run_every_stage, self, self._restarts, [known_image(size)] * device.batch_size
        )

    def stream(self, size: Size, device: Device) -> tuple[Steps, int]:
        """One step, and the number of images in it.

        The last stage is the slowest, so the more images reach it, the fewer need be timed.
        """
        enough = round(_BATCHES_AT_THE_END * device.batch_size / max(self._last_share, 1e-9))
        count = self.patience * device.batch_size  # so that a GPU's uploads overlap its runs
        if self._stages[1:]:
            count = max(min(enough, _MOST_IMAGES), count)
        images = enumerate([known_image(size)] * count)
        batches = [dict(batch) for batch in batched(images, device.batch_size)]
        stage = partial(SimpleNamespace, threshold=0.5, blends=False, rejects=False, leans=())
        stages: list[Any] = [stage(from_image=restarts) for restarts in self._restarts]

        def steps() -> Iterator[object]:
            self._arrived = [0] * len(stages)
            yield list(Cascade(self, stages, device.batch_size).run(batches))

        return steps, count


def with_blank_heads(job: Job, routes: Sequence[Route]) -> list[Rehearsal]:
    """Routes that have a stage in common share its session."""
    by_route = [stretches(route.exits) for route in routes]
    distinct, rows = list(dict.fromkeys(x for each in by_route for x in each)), head_rows(job)
    graphs = (x.graph(job.networks.of(x.exit.lane), blank_ending(x.exit, rows)) for x in distinct)
    with job.networks.cache.scratch() as scratch:
        executor = open_executor(saved(graphs, scratch), job.device, always_full=True)
    return [
        route.on(executor, [distinct.index(stretch) for stretch in own])
        for own, route in zip(by_route, routes, strict=True)
    ]
