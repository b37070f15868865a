"""An exported model, opened for prediction."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.cascade import Answer, Batch, Cascade
from offramp.checking import OpenedOnDemand, open_checked
from offramp.devices.choosing import Device, choose_device
from offramp.devices.executors import Executor, StageOutput, run_every_stage
from offramp.errors import ImageError, OfframpError, UsageError
from offramp.format.folder import reading_folder
from offramp.format.metadata import known_image
from offramp.images.arrays import is_one_frame
from offramp.images.decoding import Decoded, collect, decode_all, workers
from offramp.images.reading import ImageSource
from offramp.predictions import Prediction, rejection_reason, softmax

_BATCHES_AHEAD = 8  # for each core, so that none idles behind a batch with a hard image in it
_UNBROKEN_WAITS = 8  # a stream's uploads overlap its runs only within a stretch
_SHORT_STREAM = 128  # images; a longer one repays opening a second set of sessions


class Model:
    """A chain of stages. Many threads may call one model at once."""

    def __init__(self, folder: Path, device: Device, image_count: int | None = None) -> None:
        """Given the `image_count` of the one job that it is for, it opens only what that needs."""
        self.folder, self._process = folder.absolute(), os.getpid()
        with reading_folder(folder) as contents:
            self.stages = contents.stages
            largest = (image_count or device.batch_size) if self.stages[0].batchable else 1
            self.device = device = replace(device, batch_size=min(device.batch_size, largest))
            self._shares_cores = device.kind == "cpu" and min(device.batch_size, device.threads) > 1
            too_few_for_every_core = min(_SHORT_STREAM, device.batch_size * (device.threads - 1))
            is_long = (image_count or 0) > too_few_for_every_core
            self._is_for_long_stream = self._shares_cores and is_long
            if self._is_for_long_stream:
                device = replace(device, threads=1)
            opener = OpenedOnDemand if image_count and device.kind == "cpu" else open_checked
            self._executor: Executor = opener(folder, contents, device)
        self.classes, self.recipe = self.stages[0].classes, self.stages[0].preprocessing
        self._cascade = Cascade(self._executor, self.stages, device.batch_size)

    def predict(self, image: ImageSource, top_k: int = 0, *, bgr: bool = False) -> Prediction:
        """Classify a path, bytes, a PIL image or an array. With `bgr`, arrays are as OpenCV's.

        Raises `ImageError` if the image cannot be read.
        """
        (answer,) = self.answers([{0: self.recipe.read(image, bgr)}])
        return self.describe(answer, top_k)

    def predict_many(
        self, images: Iterable[ImageSource], top_k: int = 0, *, bgr: bool = False
    ) -> Iterator[Prediction]:
        """Classify a stream, in order. An unreadable image gives a prediction with an `error`."""
        if isinstance(images, str | bytes | os.PathLike) or is_one_frame(images):
            raise UsageError("predict_many takes a list or stream of images; for one, use predict.")
        size, threads = self.device.batch_size, self.device.threads
        ahead = 2 * size if size > 1 else 1
        return self.predict_decoded(decode_all(images, self.recipe, threads, ahead, bgr), top_k)

    def predict_decoded(self, images: Iterable[Decoded], top_k: int = 0) -> Iterator[Prediction]:
        """As `predict_many`, for what `recipe.read` gave, which must not be cropped again."""
        decoded = iter(images)
        if not self._is_for_long_stream:
            first = islice(decoded, _SHORT_STREAM if self._shares_cores else None)
            yield from self._in_order(first, top_k)
        yield from self._side_by_side(decoded, top_k)

    def _side_by_side(self, decoded: Iterable[Decoded], top_k: int) -> Iterator[Prediction]:
        """Small stages keep cores busier with a batch for each than with a share of every batch."""

        def start(batch: Iterable[Decoded]) -> Callable[[], list[Prediction]]:
            model = self if self._is_for_long_stream else self._for_long_stream
            return pool.submit(list, model._in_order(batch, top_k)).result

        threads = self.device.threads
        with workers(threads, "offramp-stream") as pool:
            batches = batched(decoded, self.device.batch_size)
            yield from chain.from_iterable(
                collect(map(start, batches), ahead=_BATCHES_AHEAD * threads)
            )

    @cached_property
    def _for_long_stream(self) -> Model:
        """Sessions take their thread count when they open. The folder may be another by now."""
        with suppress(OfframpError, OSError):
            twin = Model(self.folder, self.device, sys.maxsize)
            if twin.stages == self.stages:
                # Every stage opens now, while a failure can still fall back on this model.
                list(twin.every_stage([known_image(self.recipe.size)]))
                return twin
        return self

    def _in_order(self, decoded: Iterable[Decoded], top_k: int) -> Iterator[Prediction]:
        size, due = self.device.batch_size, 0
        done: dict[int, Prediction] = {}

        def ready() -> Iterator[Prediction]:
            nonlocal due
            while due in done:
                due += 1
                yield done.pop(due - 1)

        def readable(tickets: Iterable[tuple[int, Decoded]]) -> Iterator[Batch]:
            for items in batched(tickets, size):
                batch = {}
                for ticket, image in items:
                    if isinstance(image, ImageError):
                        done[ticket] = Prediction(error=str(image))
                    else:
                        batch[ticket] = image
                yield batch

        # In stretches, after each of which every answer is out, even if no image could be read.
        tickets, executor = enumerate(decoded), self._executor
        length = size * executor.patience * (_UNBROKEN_WAITS if executor.uploads_ahead else 1)
        for first in tickets:
            stretch = chain([first], islice(tickets, length - 1))
            for answer in self.answers(readable(stretch)):
                done[answer.ticket] = self.describe(answer, top_k)
                yield from ready()
            yield from ready()

    def answers(self, batches: Iterable[Batch]) -> Iterator[Answer]:
        """The cascade itself: raw scores of decoded images, each as soon as it leaves."""
        self._refuse_after_fork()
        return self._cascade.run(batches)

    def describe(self, answer: Answer, top_k: int = 0) -> Prediction:
        stage = self.stages[answer.stage]
        probabilities = softmax(answer.scores, stage.temperature)
        scores = answer.scores + np.array(stage.leans, np.float32) if stage.leans else answer.scores
        best = int(scores.argmax())
        ranking = np.argsort(-scores, kind="stable")[:top_k].tolist() if top_k > 0 else ()
        ranked = tuple((self.classes[index], float(probabilities[index])) for index in ranking)
        if answer.rejected:
            reason = rejection_reason(self.stages[-1])
            return Prediction(exit=answer.stage + 1, top_k=ranked, reason=reason)
        return Prediction(self.classes[best], float(probabilities[best]), answer.stage + 1, ranked)

    def every_stage(self, images: Sequence[NDArray[np.uint8]]) -> Iterator[StageOutput]:
        """Each stage's output for one batch of decoded images, with none leaving early."""
        self._refuse_after_fork()
        return run_every_stage(self._executor, [stage.from_image for stage in self.stages], images)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.folder, self.device)  # another process opens its own sessions

    def _refuse_after_fork(self) -> None:
        if os.getpid() != self._process:
            raise OfframpError(
                "This model was loaded before the process forked, and ONNX Runtime's threads do "
                "not survive a fork. Call offramp.load in each worker."
            )


def load(
    folder: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
) -> Model:
    """Open a model folder, having checked its files and its known answer.

    `threads` defaults to the cores that the process may use. `batch_size` is the most images that
    `predict_many` gives a stage at once.
    """
    chosen = choose_device(device, threads, batch_size, Path(folder))
    return Model(Path(folder), replace(chosen, compiles=True))


def load_for_one_job(
    folder: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
) -> Model:
    """As `load`, with no kernels compiled: they would not repay their time on one set of files."""
    return Model(Path(folder), choose_device(device, threads, batch_size, Path(folder)))
