"""Stages as CUDA graphs: a session for each stage and bucket, bound to fixed buffers.

A bucket is a batch size, and rows are padded to the next one. No session ever sees a second shape,
so cuDNN plans once, shape arithmetic folds to constants, and nothing that a captured graph points
at is replaced. Given a CPU device, the same code runs with no graphs, which is how it is tested.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from offramp.devices.choosing import Device
from offramp.devices.cuda.memory import Buffer, Memory, Row, rows_of
from offramp.devices.cuda.uploads import BATCHES_AHEAD, start_upload
from offramp.devices.cuda.workers import gpu_workers, is_out_of_memory
from offramp.devices.executors import (
    ACTIVATION,
    CONFIDENCE,
    EARLIER_SCORES,
    IMAGE,
    NEXT_ACTIVATION,
    SCORES,
    Scores,
    StageOutput,
)
from offramp.devices.sessions import Graph, Session, open_session, operators_on_cpu
from offramp.errors import first_line

_PATIENCE = 8  # batches, so that a stage that an eighth of the images reach still runs full
_SETTLING_RUNS = 4
_DTYPES = {"tensor(uint8)": "uint8", "tensor(float16)": "float16", "tensor(float)": "float32"}


Slot = tuple[str, str, tuple[int, ...]]


def _slot(name: str, tensor: Any) -> Slot:
    """A stage can read another's buffer in place if they agree in all this."""
    return name, tensor.type, tuple(tensor.shape[1:])


def buckets_for(batch_size: int) -> list[int]:
    """A full batch, its half and its eighth, and one image. Each has its own weights and arena."""
    return sorted({1, *(-(-batch_size // part) for part in (1, 2, 8))})


class BoundStage:
    """One stage at one batch size, ready to replay."""

    def __init__(
        self, session: Session, memory: Memory, buffers: dict[str, Buffer], captured: bool
    ) -> None:
        self._session, self._memory, self._buffers = session, memory, buffers
        self.captured = captured
        self._inputs = [each.name for each in session.get_inputs()]
        self._binding = session.io_binding()
        self._bind_inputs()
        for output in session.get_outputs():
            self._binding.bind_ortvalue_output(output.name, buffers[output.name].tensor)
        # An arena may grow for some runs, and CUDA forbids allocating during a capture.
        uncaptured = onnxruntime.RunOptions()
        uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        for _ in range(_SETTLING_RUNS if captured else 1):
            session.run_with_iobinding(self._binding, uncaptured)

    def capture(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def run(self, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        buffers, hand_over = self._buffers, self._buffers.get(NEXT_ACTIVATION)
        buffers[self._inputs[0]].fill(rows)
        if hand_over:
            hand_over.vacate()
        self._memory.settle()
        if EARLIER_SCORES in buffers:
            buffers[EARLIER_SCORES].write(np.stack(earlier))
        if not self.captured:
            self._bind_inputs()  # an input that a CPU node reads is copied when it is bound
        self._session.run_with_iobinding(self._binding)
        scores, confidence = (buffers[name].read(len(rows)) for name in (SCORES, CONFIDENCE))
        return StageOutput(scores, confidence, hand_over.lend(len(rows)) if hand_over else None)

    def _bind_inputs(self) -> None:
        for name in self._inputs:
            self._binding.bind_ortvalue_input(name, self._buffers[name].tensor)


class BufferExecutor:
    def __init__(self, graphs: Sequence[Graph], device: Device, buckets: Sequence[int]) -> None:
        self.buckets, self._device, self._workers = sorted(buckets), device, gpu_workers()
        # Where images come one at a time, as from a camera, no answer waits for the next image.
        self.patience, self.uploads_ahead = (
            (_PATIENCE, BATCHES_AHEAD) if max(buckets) > 1 else (1, 0)
        )
        self.slow_stages: dict[int, str] = {}
        # Nothing else holds a session, so that the device's thread is the one to free them.
        self.chains: dict[int, list[BoundStage]] = {bucket: [] for bucket in self.buckets}
        self._workers.free_after(self, self.chains.clear)
        try:
            self._workers.open(lambda: self._open(graphs))
        except Exception:
            self._workers.run(self.chains.clear)  # now, so that a retry has the whole card
            raise

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> list[Row]:
        if len(images) == 1:  # the first stage copies it straight into its own input
            return rows_of(images[0][np.newaxis], 1)
        return rows_of(start_upload(images, self._device.kind), len(images))

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        for row in rows:
            if isinstance(upload := row.batch.data, Future):
                row.batch.data = upload.result()
        bucket = next(bucket for bucket in self.buckets if bucket >= len(rows))
        return self._workers.run(lambda: self.chains[bucket][stage].run(rows, earlier))

    def _open(self, graphs: Sequence[Graph]) -> None:
        memory = Memory(self._device)
        for bucket in reversed(self.buckets):  # if memory is short, the largest shows it soonest
            shared: dict[Slot, Buffer] = {}
            for index, graph in enumerate(graphs):
                self.chains[bucket].append(self._open_stage(index, graph, bucket, memory, shared))

    def _open_stage(
        self, index: int, graph: Graph, bucket: int, memory: Memory, shared: dict[Slot, Buffer]
    ) -> BoundStage:
        """`shared` holds the buffers that the stages before this one offer to it."""

        def bind(session: Session, captured: bool) -> BoundStage:
            tensors = {x.name: x for x in (*session.get_inputs(), *session.get_outputs())}
            buffers = {
                name: shared.get(_slot(name, tensor))
                or Buffer(memory, [bucket, *tensor.shape[1:]], _DTYPES[tensor.type])
                for name, tensor in tensors.items()
            }
            stage = BoundStage(session, memory, buffers, captured)
            for name, read_as in ((IMAGE, IMAGE), (NEXT_ACTIVATION, ACTIVATION)):
                if name in buffers:
                    shared[_slot(read_as, tensors[name])] = buffers[name]
            return stage

        refusal = stage = None
        if self._device.kind == "cuda" and index not in self.slow_stages:
            try:
                stage = bind(open_session(graph, self._device, batch=bucket, capture=True), True)
                stage.capture()
                return stage
            except Exception as error:  # any other fault that is not the capture's recurs below
                # An allocation that a capture forbids reads just like a full card.
                if stage is None and is_out_of_memory(error):
                    raise
                refusal, stage = first_line(error), None
        session = open_session(graph, self._device, batch=bucket)
        if refusal:
            operators = ", ".join(operators_on_cpu(session))
            self.slow_stages[index] = f"the CPU runs its {operators}" if operators else refusal
        return bind(session, False)
