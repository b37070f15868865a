"""Rows in the device's memory, and the fixed buffers that a CUDA graph reads and writes.

A row stays in the buffer where it was written until something else needs that buffer, and is
copied out only if somebody still holds it. So only survivors are copied, and a lone image goes
through every stage uncopied. `Memory` and `Buffer` are not safe to call from two threads.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike, NDArray

from offramp.devices.choosing import Device
from offramp.devices.cuda.small_graphs import INT64, OUTPUT, SEND, UINT8, small_graph
from offramp.devices.sessions import open_session

type Tensor = Any  # onnxruntime.OrtValue


@dataclass(eq=False, slots=True)
class Batch:
    data: Any  # a Tensor; before its first use, an array on the host or the Future of an upload


@dataclass(eq=False, slots=True, weakref_slot=True)
class Row:
    """One image's pixels or activation. It keeps its values while it lives, wherever it lies."""

    batch: Batch
    index: int


def rows_of(data: Any, count: int) -> list[Row]:
    batch = Batch(data)
    return [Row(batch, index) for index in range(count)]


def to_device(array: NDArray[Any], kind: str) -> Tensor:
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array), kind, 0)


class _Copy(NamedTuple):
    source: Tensor
    rows: NDArray[np.int64]
    target: Tensor
    start: int
    row_bytes: int

    @property
    def word(self) -> type[np.integer]:
        """A GPU thread copies one element, so rows are seen as the widest words that fit."""
        return np.uint8 if self.row_bytes % 8 else np.int64


class Memory:
    """Copies rows between tensors without a trip to the host, and waits once for many copies."""

    def __init__(self, device: Device) -> None:
        self.kind = device.kind
        self._ordered: deque[_Copy] = deque()
        self._without_waiting = onnxruntime.RunOptions()
        self._without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # Left to itself, ONNX Runtime would send the row numbers up first, and wait for that too.
        nodes = [(SEND[device.kind], ["rows"], "sent"), ("Gather", ["source", "sent"], OUTPUT)]
        self._gathers: dict[type[np.integer], Any] = {}
        for word, element_type in ((np.uint8, UINT8), (np.int64, INT64)):
            graph = small_graph(nodes, {"source": element_type, "rows": INT64}, element_type)
            session = open_session(graph, device)
            self._gathers[word] = session, session.io_binding()

    def gather(self, source: Tensor, rows: Sequence[int], target: Tensor, start: int) -> None:
        """target[start : start + len(rows)] = source[rows], by the end of the next `settle`."""
        row_bytes = source.tensor_size_in_bytes() // source.shape()[0]
        self._ordered.append(_Copy(source, np.array(rows, np.int64), target, start, row_bytes))

    def settle(self) -> None:
        """A session has one stream, so its copies run in order and only its last is waited for."""
        copies = list(self._ordered)  # this keeps their tensors alive until they are done
        last = {copy.word: copy for copy in copies}
        for copy in copies:
            self._start(copy, None if copy is last[copy.word] else self._without_waiting)
            self._ordered.popleft()  # after a failure the rest stay due, as rows point at them

    def _start(self, copy: _Copy, options: Any) -> None:
        session, binding = self._gathers[copy.word]
        form, width = (self.kind, 0, copy.word), copy.row_bytes // np.dtype(copy.word).itemsize
        binding.bind_input("source", *form, [copy.source.shape()[0], width], copy.source.data_ptr())
        binding.bind_cpu_input("rows", copy.rows)
        address = copy.target.data_ptr() + copy.start * copy.row_bytes
        binding.bind_output(OUTPUT, *form, [len(copy.rows), width], address)
        session.run_with_iobinding(binding, options)


class Buffer:
    """A tensor at a fixed address. Rows past those in use are padding, and hold older values."""

    def __init__(self, memory: Memory, shape: Sequence[int], dtype: DTypeLike) -> None:
        self._memory, self._shape, self._dtype = memory, tuple(shape), dtype
        self.tensor = to_device(np.zeros(shape, dtype), memory.kind)
        self._tenants: list[weakref.ref[Row]] = []

    def read(self, count: int) -> NDArray[Any]:
        self._memory.settle()
        return np.array(self.tensor.numpy()[:count])  # on a CPU, numpy() is a view

    def lend(self, count: int) -> list[Row]:
        """The first rows of the present contents."""
        rows = rows_of(self.tensor, count)
        self._tenants = list(map(weakref.ref, rows))
        return rows

    def vacate(self) -> None:
        """Move out the rows that somebody still holds. Call it before they are overwritten."""
        if held := [row for tenant in self._tenants if (row := tenant())]:
            form = [len(held), *self._shape[1:]], self._dtype, self._memory.kind, 0
            home = Batch(onnxruntime.OrtValue.ortvalue_from_shape_and_type(*form))
            self._memory.gather(self.tensor, [row.index for row in held], home.data, 0)
            for index, row in enumerate(held):
                row.batch, row.index = home, index
        self._tenants = []

    def write(self, array: NDArray[Any]) -> None:
        self.vacate()
        self._memory.settle()
        if missing := self._shape[0] - len(array):
            array = np.concatenate([array, np.zeros((missing, *self._shape[1:]), array.dtype)])
        self.tensor.update_inplace(np.ascontiguousarray(array))  # version 1.24 ignores strides

    def fill(self, rows: Sequence[Row]) -> None:
        """Make these the first rows, by the end of the next `settle`."""
        if all(x.batch.data is self.tensor and x.index == place for place, x in enumerate(rows)):
            return
        first = rows[0]
        if self._shape[0] == 1 and isinstance(first.batch.data, np.ndarray):
            self.write(first.batch.data[first.index : first.index + 1])
            first.batch, first.index, self._tenants = Batch(self.tensor), 0, [weakref.ref(first)]
            return

        self.vacate()
        start = 0
        for batch, run in groupby(rows, key=lambda row: row.batch):
            if isinstance(batch.data, np.ndarray):
                batch.data = to_device(batch.data, self._memory.kind)
            indices = [row.index for row in run]
            self._memory.gather(batch.data, indices, self.tensor, start)
            start += len(indices)
