"""Stages as CUDA graphs: a session for each stage and bucket, bound to fixed buffers.

A bucket is a batch size, and rows are padded to the next one. No session ever sees a second shape,
so cuDNN plans once, shape arithmetic folds to constants, and nothing that a captured graph points
at is replaced. Given a CPU device, the same code runs with no graphs, which is how it is tested.
"""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.devices.choosing import Device
from offramp.devices.cuda.memory import Batch, Buffer, Memory
from offramp.devices.executors import (
    ACTIVATION,
    CONFIDENCE,
    EARLIER_SCORES,
    IMAGE,
    NEXT_ACTIVATION,
    SCORES,
    Row,
    Scores,
    StageOutput,
)
from offramp.devices.sessions import Graph, Session, open_session

log = logging.getLogger(__name__)

_DTYPES = {"tensor(uint8)": "uint8", "tensor(float16)": "float16", "tensor(float)": "float32"}


Slot = tuple[str, str, tuple[int, ...]]


def _slot(name: str, tensor: Any) -> Slot:
    """A stage can read another's buffer in place if they agree in all this."""
    return name, tensor.type, tuple(tensor.shape[1:])


def buckets_for(batch_size: int) -> list[int]:
    """A full batch, its half, quarter and eighth, and one image. Each copies the weights."""
    return sorted({1, *(-(-batch_size // part) for part in (1, 2, 4, 8))})


@cache
def _device_thread(process: int) -> ThreadPoolExecutor:
    """ONNX Runtime keeps graphs by thread, and a capture fails if another thread uses the GPU.

    So all the models of a process share one. A forked child does not inherit it.
    """
    return ThreadPoolExecutor(1, "offramp-device")


class BoundStage:
    """One stage at one batch size, ready to replay."""

    def __init__(self, session: Session, buffers: dict[str, Buffer], captured: bool) -> None:
        self._session, self._buffers, self.captured = session, buffers, captured
        self._inputs = [each.name for each in session.get_inputs()]
        self._binding = session.io_binding()
        self._bind_inputs()
        for output in session.get_outputs():
            self._binding.bind_ortvalue_output(output.name, buffers[output.name].tensor)
        session.run_with_iobinding(self._binding)  # the first run plans, allocates and captures

    def run(self, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        buffers, hand_over = self._buffers, self._buffers.get(NEXT_ACTIVATION)
        buffers[self._inputs[0]].fill(rows)
        if EARLIER_SCORES in buffers:
            buffers[EARLIER_SCORES].write(np.stack(earlier))
        if hand_over:
            hand_over.vacate()
        if not self.captured:
            self._bind_inputs()  # an input that a CPU node reads is copied when it is bound
        self._session.run_with_iobinding(self._binding)
        scores, confidence = (buffers[name].read(len(rows)) for name in (SCORES, CONFIDENCE))
        return StageOutput(scores, confidence, hand_over.lend() if hand_over else None)

    def _bind_inputs(self) -> None:
        for name in self._inputs:
            self._binding.bind_ortvalue_input(name, self._buffers[name].tensor)


class BufferExecutor:
    patience = 8  # a stage that an eighth of the images reach still runs full

    def __init__(self, graphs: Sequence[Graph], device: Device, buckets: Sequence[int]) -> None:
        self._device, self._thread = device, _device_thread(os.getpid())
        self.chains = self._thread.submit(self._open, graphs, sorted(buckets)).result()

    def upload(self, images: Sequence[NDArray[np.uint8]]) -> Batch:
        return Batch(np.stack(images))  # the first stage copies it straight into its own input

    def run(self, stage: int, rows: Sequence[Row], earlier: Sequence[Scores]) -> StageOutput:
        chain = next(chain for bucket, chain in self.chains.items() if bucket >= len(rows))
        return self._thread.submit(chain[stage].run, rows, earlier).result()

    def _open(self, graphs: Sequence[Graph], buckets: Sequence[int]) -> dict[int, list[BoundStage]]:
        self._memory = Memory(self._device)
        self._uncapturable: set[int] = set()
        chains: dict[int, list[BoundStage]] = {bucket: [] for bucket in buckets}
        for bucket, chain in chains.items():
            shared: dict[Slot, Buffer] = {}
            chain += (self._open_stage(*each, bucket, shared) for each in enumerate(graphs))
        return chains

    def _open_stage(
        self, index: int, graph: Graph, bucket: int, shared: dict[Slot, Buffer]
    ) -> BoundStage:
        """`shared` holds the buffers that the stages before this one offer to it."""

        def bind(capture: bool) -> BoundStage:
            session = open_session(graph, self._device, batch=bucket, capture=capture)
            tensors = {x.name: x for x in (*session.get_inputs(), *session.get_outputs())}
            buffers = {
                name: shared.get(_slot(name, tensor)) or self._buffer(tensor, bucket)
                for name, tensor in tensors.items()
            }
            stage = BoundStage(session, buffers, capture)
            for name, read_as in ((IMAGE, IMAGE), (NEXT_ACTIVATION, ACTIVATION)):
                if name in buffers:
                    shared[_slot(read_as, tensors[name])] = buffers[name]
            return stage

        if self._device.kind == "cuda" and index not in self._uncapturable:
            try:
                return bind(capture=True)
            except Exception as error:  # a fault that is not the capture's is raised again below
                self._uncapturable.add(index)
                log.warning("Stage %d runs without a CUDA graph, so slower: %s", index + 1, error)
        return bind(capture=False)

    def _buffer(self, tensor: Any, bucket: int) -> Buffer:
        return Buffer(self._memory, [bucket, *tensor.shape[1:]], _DTYPES[tensor.type])
