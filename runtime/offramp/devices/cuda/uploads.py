"""Images on their way to the device, while it works on those before them.

Joining a batch's images takes as long as a small stage, and so does sending them. So one batch is
joined while the one before it is sent, and the one before that runs.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache

import numpy as np
from numpy.typing import NDArray
from onnxruntime import OrtValue

from offramp.devices.choosing import Device
from offramp.devices.cuda.memory import Tensor
from offramp.devices.cuda.small_graphs import OUTPUT, SEND, UINT8, small_graph
from offramp.devices.cuda.workers import gpu_workers
from offramp.devices.sessions import Session, open_session

BATCHES_AHEAD = 2


def start_upload(images: Sequence[NDArray[np.uint8]], kind: str) -> Future[Tensor]:
    workers = gpu_workers()
    joined = workers.on_host(lambda: np.stack(images))
    return workers.upload(lambda: _send(joined.result(), kind))


def _send(pixels: NDArray[np.uint8], kind: str) -> Tensor:
    session = _sender(kind)
    tensor = OrtValue.ortvalue_from_shape_and_type(pixels.shape, np.uint8, kind, 0)
    binding = session.io_binding()
    binding.bind_cpu_input("pixels", np.ascontiguousarray(pixels))
    binding.bind_ortvalue_output(OUTPUT, tensor)
    session.run_with_iobinding(binding)
    return tensor


@cache
def _sender(kind: str) -> Session:
    """A session lets other Python threads run while it copies, which an OrtValue does not."""
    graph = small_graph([(SEND[kind], ["pixels"], OUTPUT)], {"pixels": UINT8}, UINT8)
    return open_session(graph, Device(kind, 1, 1))
