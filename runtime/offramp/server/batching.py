"""Decode requests' images on a few threads, and feed them to the cascade on one."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from offramp.cascade import Answer, Batch
from offramp.images.reading import count_pixels
from offramp.model import Model
from offramp.server.limits import PixelBudget
from offramp.server.sampling import Sampler

Upload = bytes | NDArray[np.uint8]
"""A file's contents, or pixels. Never text, which `read_image` would open as a path."""


class _Job(NamedTuple):
    pixels: NDArray[np.uint8]
    answer: Future[Answer]


class Batcher:
    """A batch is whatever gathered while the last one ran: there is no timer to wait for."""

    def __init__(
        self, model: Model, max_pixels: int, on_batch: Callable[[int], None],
        sampler: Sampler | None = None,
    ) -> None:  # fmt: skip
        self._model, self._sampler = model, sampler
        self._on_batch = on_batch
        self._budget = PixelBudget(max_pixels)
        self._decoders = ThreadPoolExecutor(model.device.threads, "offramp-decode")
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._work, name="offramp-cascade", daemon=True)

    def __enter__(self) -> Batcher:
        self._worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Answer every image that was submitted, then stop."""
        self._decoders.shutdown()
        self._jobs.put(None)
        self._worker.join()

    @property
    def running(self) -> bool:
        return self._worker.is_alive()

    def submit(self, image: Upload) -> Future[Answer]:
        answer: Future[Answer] = Future()
        answer.set_running_or_notify_cancel()  # from here on it cannot be cancelled under us
        self._decoders.submit(self._decode, image, answer)
        return answer

    def _decode(self, image: Upload, answer: Future[Answer]) -> None:
        try:
            with self._budget.hold(count_pixels(image)):
                self._jobs.put(_Job(self._model.recipe.read(image), answer))
        except Exception as error:
            answer.set_exception(_without_frames(error))

    def _work(self) -> None:
        while first := self._jobs.get():
            self._run(self._gather(first))
            while self._sampler and self._jobs.empty() and self._sampler.step():
                pass

    def _gather(self, first: _Job) -> Iterator[Sequence[_Job]]:
        """Batches for as long as images are waiting, so a device can regroup their survivors."""
        waiting = itertools.chain([first], iter(self._poll, None))
        for jobs in batched(waiting, self._model.device.batch_size):
            self._on_batch(len(jobs))
            if self._sampler:
                for job in jobs:
                    self._sampler.offer(job.pixels)
            yield jobs

    def _poll(self) -> _Job | None:
        if self._jobs.empty():  # only this thread takes jobs, so `get` cannot block
            return None
        if (job := self._jobs.get()) is None:
            self._jobs.put(None)  # the order to stop is for `_work`
        return job

    def _run(self, groups: Iterable[Sequence[_Job]]) -> None:
        unanswered: dict[int, _Job] = {}
        tickets = itertools.count()

        def admit(jobs: Sequence[_Job]) -> Batch:
            numbered = {next(tickets): job for job in jobs}
            unanswered.update(numbered)
            return {ticket: job.pixels for ticket, job in numbered.items()}

        try:
            for answer in self._model.answers(map(admit, groups)):
                unanswered.pop(answer.ticket).answer.set_result(answer)
        except Exception as error:
            for job in unanswered.values():
                if len(unanswered) == 1:
                    job.answer.set_exception(error)
                else:  # alone, so that only the image at fault fails
                    self._run([[job]])


def _without_frames(error: Exception) -> Exception:
    """A traceback would keep a half-decoded image alive after its room was given back."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
