"""The threads that may touch the GPU, which all the models of a process share.

ONNX Runtime keeps CUDA graphs by thread, and a capture fails if another thread uses the GPU
meanwhile. So one thread opens, runs and frees every model's sessions. Two more upload images, and
keep off the GPU while the first opens anything.
"""

import os
import re
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

from offramp.errors import DeviceError

# As ONNX Runtime's arena, the CUDA runtime, and cuBLAS or cuDNN put it.
_OUT_OF_MEMORY = re.compile("Failed to allocate memory|out of memory|ALLOC(ATION)?_FAILED")


class Workers:
    def __init__(self) -> None:
        self._device = ThreadPoolExecutor(1, "offramp-device")
        self._device_thread = self._device.submit(threading.current_thread).result()
        self._uploads = ThreadPoolExecutor(2, "offramp-upload")
        self._turn = threading.RLock()
        self._dropped: deque[Callable[[], object]] = deque()
        self._calls_to_free: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._pass_on_calls, name="offramp-free", daemon=True).start()

    def run[T](self, work: Callable[[], T]) -> T:
        if threading.current_thread() is self._device_thread:  # or it would wait for itself
            return work()
        return self._device.submit(_explained, work).result()

    def open[T](self, work: Callable[[], T]) -> T:
        """As `run`, for work that may capture a graph. Models that were dropped are freed first."""
        self.run(self._free_dropped)
        return self.run(lambda: self.in_turn(work))

    def upload[T](self, work: Callable[[], T]) -> Future[T]:
        """`work` may touch the GPU only through `in_turn`."""
        return self._uploads.submit(_explained, work)

    def in_turn[T](self, work: Callable[[], T]) -> T:
        """Wait until no session is opening and no upload is being sent. Stages may be running."""
        with self._turn:
            return work()

    def free_after(self, owner: object, free: Callable[[], object]) -> None:
        """Call `free` on the device's thread once `owner` is gone."""
        weakref.finalize(owner, self._drop, free).atexit = False

    def _drop(self, free: Callable[[], object]) -> None:
        """A finaliser cannot submit work: it may interrupt a `submit` that holds the lock."""
        self._dropped.append(free)
        self._calls_to_free.put(None)

    def _pass_on_calls(self) -> None:
        with suppress(RuntimeError):  # the interpreter is shutting down
            while True:
                self._calls_to_free.get()
                self._device.submit(self._free_dropped)

    def _free_dropped(self) -> None:
        while self._dropped:
            self._dropped.popleft()()


_by_process: dict[int, Workers] = {}  # a forked child does not inherit threads
_starting = threading.Lock()


def gpu_workers() -> Workers:
    with _starting:
        if os.getpid() not in _by_process:
            _by_process[os.getpid()] = Workers()
        return _by_process[os.getpid()]


def is_out_of_memory(error: Exception) -> bool:
    return bool(_OUT_OF_MEMORY.search(str(error)))


def _explained[T](work: Callable[[], T]) -> T:
    try:
        return work()
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        traceback.clear_frames(error.__traceback__)  # or they take sessions to the caller's thread
        if is_out_of_memory(error):
            raise DeviceError(
                "The GPU is out of memory. Lower --batch-size (batch_size in Python), or stop "
                "what else is using the card; nvidia-smi lists it."
            ) from error
        raise
