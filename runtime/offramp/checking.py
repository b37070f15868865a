"""No stage answers a caller before it has given its known answer on this machine."""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offramp.devices.choosing import Device
from offramp.devices.executors import (
    CpuExecutor,
    Executor,
    Row,
    Scores,
    StageOutput,
    open_executor,
    run_every_stage,
)
from offramp.errors import ModelError, OfframpError
from offramp.format.folder import Contents, stage_path
from offramp.format.metadata import StageInfo, known_image

log = logging.getLogger(__name__)


def open_checked(folder: Path, contents: Contents, device: Device) -> Executor:
    with _opening(folder):
        executor = open_executor(contents.graphs, device)
    for count in executor.buckets:
        deque(_checks(executor, folder, contents.stages, device, count), maxlen=0)
    for index, cause in sorted(executor.slow_stages.items()):
        log.warning("Stage %d runs without a CUDA graph, so slower: %s", index + 1, cause)
    return executor


class OpenedOnDemand:
    """A CPU executor that opens and checks each stage when the first image reaches it.

    The last stages are the slowest to open, and most images never need them.
    """

    patience, uploads_ahead = CpuExecutor.patience, CpuExecutor.uploads_ahead

    def __init__(self, folder: Path, contents: Contents, device: Device) -> None:
        self._folder, self._executor = folder, CpuExecutor([], device)
        self._unopened, self._ready = deque(contents.graphs), 0
        self._checks = _checks(self._executor, folder, contents.stages, device, 1)
        self._lock, self._failure = threading.Lock(), ""
        self._open_next()

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> Sequence[Row]:
        return self._executor.upload(images)

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        if stage >= self._ready:
            with self._lock:
                while stage >= self._ready:
                    self._open_next()
        return self._executor.run(stage, rows, earlier)

    def _open_next(self) -> None:
        if self._failure:
            raise ModelError(self._failure)
        try:
            with _opening(self._folder):
                self._executor.add(self._unopened.popleft())
                next(self._checks)
        except BaseException as error:  # its graph is spent, so the stage cannot be tried again
            self._failure = str(error) or f"Opening {self._folder} was interrupted."
            raise
        self._ready += 1


def _checks(
    executor: Executor, folder: Path, stages: Sequence[StageInfo], device: Device, count: int
) -> Iterator[None]:
    """Check a batch of `count`, one stage for each step."""
    image = known_image(stages[0].preprocessing.size)
    # Every other row differs, so that a kernel that mixes rows is caught too.
    batch = [~image if row % 2 else image for row in range(count)]
    outputs = run_every_stage(executor, [stage.from_image for stage in stages], batch)
    for stage, output in zip(stages, outputs, strict=True):
        error = np.sqrt(np.mean((output.scores[::2] - stage.known_scores) ** 2, axis=1)).max()
        if not error <= stage.known_tolerance:
            raise ModelError(
                f"{stage_path(folder, stage.stage)} gives the wrong answer for its known input on "
                f"{device.kind}, in a batch of {count} (off by {error:.3g}, allowed "
                f"{stage.known_tolerance:.3g}). "
                "Try another ONNX Runtime version, or export with --precision fp32."
            )
        yield


@contextmanager
def _opening(folder: Path) -> Iterator[None]:
    try:
        yield
    except OfframpError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(f"ONNX Runtime cannot open {folder}: {error}") from error
