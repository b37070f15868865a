"""Images on their way to the device, while it works on those before them.

Joining a batch's images takes as long as a small stage, so two threads take turns at it. They join
them in page-locked memory, which the card reads five times as fast as any other.
"""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

from offramp.devices.choosing import Device
from offramp.devices.cuda.memory import Tensor
from offramp.devices.cuda.small_graphs import FETCH, OUTPUT, SEND, UINT8, small_graph
from offramp.devices.cuda.workers import gpu_workers
from offramp.devices.sessions import Session, open_session

BATCHES_AHEAD = 2


class _Staging(threading.local):
    """Each thread's page-locked bytes, for each kind of device."""

    def __init__(self) -> None:
        self._by_kind: dict[str, Tensor] = {}

    def array(self, shape: Sequence[int], kind: str) -> NDArray[np.uint8]:
        size = math.prod(shape)
        if kind not in self._by_kind or self._by_kind[kind].shape()[0] < size:
            # The arena keeps every size that it has given out, so there must be few.
            rounded = 1 << (size - 1).bit_length()
            self._by_kind[kind] = gpu_workers().in_turn(lambda: _page_locked(rounded, kind))
        return np.asarray(self._by_kind[kind].numpy()[:size]).reshape(shape)


_staging = _Staging()


def start_upload(images: Sequence[NDArray[np.uint8]], kind: str) -> Future[Tensor]:
    workers = gpu_workers()

    def upload() -> Tensor:
        pixels = np.stack(images, out=_staging.array((len(images), *images[0].shape), kind))
        return workers.in_turn(lambda: _send(pixels, kind))

    return workers.upload(upload)


def _send(pixels: NDArray[np.uint8], kind: str) -> Tensor:
    session = _copier(SEND[kind], kind)
    tensor = OrtValue.ortvalue_from_shape_and_type(pixels.shape, np.uint8, kind, 0)
    binding = session.io_binding()
    binding.bind_cpu_input("bytes", pixels)
    binding.bind_ortvalue_output(OUTPUT, tensor)
    session.run_with_iobinding(binding)
    return tensor


def _page_locked(size: int, kind: str) -> Tensor:
    """ONNX Runtime gives out such memory only as the result of a copy from the device.

    Version 1.24 then moves it to ordinary memory, where the images are joined just as well.
    """
    blank = OrtValue.ortvalue_from_shape_and_type([size], np.uint8, kind, 0)
    return _copier(FETCH[kind], kind).run_with_ort_values(None, {"bytes": blank})[0]


@cache
def _copier(operator: str, kind: str) -> Session:
    """A session lets other Python threads run while it copies, which an OrtValue does not."""
    graph = small_graph([(operator, ["bytes"], OUTPUT)], {"bytes": UINT8}, UINT8)
    return open_session(graph, Device(kind, 1, 1))
