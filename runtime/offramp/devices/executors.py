"""The little that the cascade needs from a device, and its CPU form.

Every stage keeps one contract. It takes `image` or `activation` and, if it blends, the previous
stage's scores as `earlier_scores`. It gives `scores`, `confidence` and, if the next stage
continues from it, `next_activation`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from offramp.devices.choosing import Device
from offramp.devices.sessions import Graph, Session, open_session

IMAGE, ACTIVATION, EARLIER_SCORES = "image", "activation", "earlier_scores"
SCORES, CONFIDENCE, NEXT_ACTIVATION = "scores", "confidence", "next_activation"

type Row = Any
"""One image's pixels or activation on the device, which keeps it only while somebody holds it."""

Scores = NDArray[np.float32]


class StageOutput(NamedTuple):
    scores: Scores  # images × classes, on the host
    confidence: NDArray[np.float32]  # images, on the host
    activation: Any = None  # a Row for each image


class Executor(Protocol):
    """Runs stages. It may be called from many threads, and what it returns is never overwritten."""

    patience: int
    """How many batches a survivor may wait for others, so that deep stages run full."""

    uploads_ahead: int
    """How many batches to upload before their turn, so that the host and device both work."""

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> Sequence[Row]:
        """Start putting images on the device. They must not change until a stage has run them."""

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        """Gather rows, at most a batch of them, and run the stage with that index on them.

        `earlier` holds each row's scores so far, which only a stage that blends reads.
        """


class OpenExecutor(Executor, Protocol):
    """An executor with sessions of its own."""

    @property
    def buckets(self) -> Sequence[int]:
        """The batch sizes that have kernels of their own, each of which could be wrong."""

    @property
    def slow_stages(self) -> Mapping[int, str]:
        """The indices of the stages that could not be captured as CUDA graphs, and why."""


class CpuExecutor:
    patience, uploads_ahead = 1, 0  # small batches cost a CPU little, so answers need not wait
    buckets = (1,)

    def __init__(self, graphs: Sequence[Graph], device: Device) -> None:
        self.slow_stages: dict[int, str] = {}
        self._device = device
        self._sessions: list[Session] = []
        self._inputs: list[list[str]] = []
        for graph in graphs:
            self.add(graph)

    def add(self, graph: Graph) -> None:
        """Open the next stage."""
        self._sessions.append(open_session(graph, self._device))
        self._inputs.append([each.name for each in self._sessions[-1].get_inputs()])

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> Sequence[NDArray[np.uint8]]:
        return images

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        feeds = dict(zip(self._inputs[stage], map(_stack, (rows, earlier)), strict=False))
        return StageOutput(*self._sessions[stage].run(None, feeds))


def _stack(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays[0][np.newaxis] if len(arrays) == 1 else np.stack(arrays)


def open_executor(
    graphs: Sequence[Graph], device: Device, *, always_full: bool = False
) -> OpenExecutor:
    """With `always_full`, a GPU prepares for full batches alone, and pads any smaller one."""
    if device.kind == "cpu":
        return CpuExecutor(graphs, device)
    from offramp.devices.cuda.executor import BufferExecutor, buckets_for

    buckets = [device.batch_size] if always_full else buckets_for(device.batch_size)
    return BufferExecutor(graphs, device, buckets)


def run_every_stage(
    executor: Executor, from_image: Sequence[bool], images: Sequence[NDArray[np.uint8]]
) -> Iterator[StageOutput]:
    """Take a batch through all the stages, one for each step, with no image leaving."""
    uploaded = activation = executor.upload(images)
    scores: list[Scores] = []
    for stage, restarts in enumerate(from_image):
        output = executor.run(stage, uploaded if restarts else activation, scores)
        activation, scores = output.activation, list(output.scores)
        yield output
