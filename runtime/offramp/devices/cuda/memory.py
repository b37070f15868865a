"""Batches in the device's memory, and the fixed buffers that a CUDA graph reads and writes.

A batch stays in the buffer where it was written until something else needs that buffer, and is
copied out only if somebody still holds it. So a lone image goes through every stage uncopied.
Nothing here is safe to call from two threads.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import DTypeLike, NDArray

from offramp.devices.choosing import Device
from offramp.devices.cuda.one_node import INT64, OUTPUT, UINT8, one_node
from offramp.devices.executors import Row
from offramp.devices.sessions import open_session

Tensor: TypeAlias = Any  # onnxruntime.OrtValue


@dataclass(eq=False)
class Batch:
    """Rows that keep their values for as long as it lives, wherever they lie."""

    data: NDArray[Any] | Tensor  # an array until its first use


class Memory:
    """Makes tensors on a device, and copies rows between them without a trip to the host."""

    def __init__(self, device: Device) -> None:
        self._place = device.kind, 0
        self._gathers = {}
        for word, element_type in ((np.uint8, UINT8), (np.int64, INT64)):
            graph = one_node("Gather", {"source": element_type, "rows": INT64}, element_type)
            session = open_session(graph, device)
            self._gathers[word] = session, session.io_binding()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array, *self._place)

    def clone(self, source: Tensor) -> Tensor:
        shape, element_type = source.shape(), source.element_type()
        copy = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, element_type, *self._place)
        self.gather(source, range(shape[0]), copy, 0)
        return copy

    def gather(self, source: Tensor, rows: Sequence[int], target: Tensor, start: int) -> None:
        """target[start : start + len(rows)] = source[rows]"""
        length = source.shape()[0]
        row_bytes = source.tensor_size_in_bytes() // length
        # A GPU thread copies one element, so rows are seen as the widest words that fit.
        word = np.uint8 if row_bytes % 8 else np.int64
        width = row_bytes // np.dtype(word).itemsize
        session, binding = self._gathers[word]
        binding.bind_input("source", *self._place, word, [length, width], source.data_ptr())
        binding.bind_cpu_input("rows", np.array(rows, np.int64))
        address = target.data_ptr() + start * row_bytes
        binding.bind_output(OUTPUT, *self._place, word, [len(rows), width], address)
        session.run_with_iobinding(binding)


class Buffer:
    """A tensor at a fixed address. Rows past those in use are padding, and hold older values."""

    def __init__(self, memory: Memory, shape: Sequence[int], dtype: DTypeLike) -> None:
        self._memory, self._shape = memory, tuple(shape)
        self.tensor = memory.upload(np.zeros(shape, dtype))
        self._tenant: weakref.ref[Batch] | None = None

    def read(self, count: int) -> NDArray[Any]:
        return np.array(self.tensor.numpy()[:count])  # on a CPU, numpy() is a view

    def lend(self) -> Batch:
        """The present contents, as a batch."""
        batch = Batch(self.tensor)
        self._tenant = weakref.ref(batch)
        return batch

    def vacate(self) -> None:
        """Call this before the contents are overwritten."""
        if self._tenant and (batch := self._tenant()):
            batch.data = self._memory.clone(self.tensor)
        self._tenant = None

    def write(self, array: NDArray[Any]) -> None:
        self.vacate()
        if missing := self._shape[0] - len(array):
            array = np.concatenate([array, np.zeros((missing, *self._shape[1:]), array.dtype)])
        self.tensor.update_inplace(array)

    def fill(self, rows: Sequence[Row]) -> None:
        """Make these the first rows."""
        first = rows[0][0]
        if all(batch is first and row == place for place, (batch, row) in enumerate(rows)):
            if first.data is self.tensor:
                return
            if isinstance(first.data, np.ndarray) and len(first.data) <= self._shape[0]:
                self.write(first.data)
                first.data, self._tenant = self.tensor, weakref.ref(first)
                return

        self.vacate()
        start = 0
        for batch, run in groupby(rows, key=lambda row: row[0]):
            if isinstance(batch.data, np.ndarray):
                batch.data = self._memory.upload(batch.data)
            indices = [index for _, index in run]
            self._memory.gather(batch.data, indices, self.tensor, start)
            start += len(indices)
