"""An exported model, opened for prediction."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.cascade import Answer, Batch, Cascade
from offramp.devices.choosing import Device, choose_device
from offramp.devices.executors import StageOutput, open_executor, run_every_stage
from offramp.errors import ImageError, ModelError, OfframpError, UsageError
from offramp.format.folder import read_folder, stage_path
from offramp.format.metadata import known_image
from offramp.images.arrays import is_one_frame
from offramp.images.decoding import Decoded, batched, collect, decode_all, workers
from offramp.images.reading import ImageSource
from offramp.predictions import Prediction, rejection_reason, softmax

log = logging.getLogger(__name__)

_UNBROKEN_WAITS = 8  # a stream's uploads overlap its runs only within a stretch
_SHORT_STREAM = 128  # images; a longer one repays opening a second set of sessions


class Model:
    """A chain of stages. Many threads may call one model at once."""

    def __init__(self, folder: Path, device: Device) -> None:
        self.folder = folder.absolute()
        self.stages, graphs = read_folder(folder)
        self.classes = self.stages[0].classes
        self.recipe = self.stages[0].preprocessing
        self.device = device if self.stages[0].batchable else replace(device, batch_size=1)
        self._process = os.getpid()
        try:
            self._executor = open_executor(graphs, self.device)
        except OfframpError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ModelError(f"ONNX Runtime cannot open {folder}: {error}") from error
        self._cascade = Cascade(self._executor, self.stages, self.device.batch_size)
        self._check_known_answer()
        for index, cause in sorted(self._executor.slow_stages.items()):
            log.warning("Stage %d runs without a CUDA graph, so slower: %s", index + 1, cause)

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
        if self.device.kind == "cpu" and min(self.device.batch_size, self.device.threads) > 1:
            yield from self._in_order(islice(decoded, _SHORT_STREAM), top_k)
            yield from self._side_by_side(decoded, top_k)
        else:
            yield from self._in_order(decoded, top_k)

    def _side_by_side(self, decoded: Iterable[Decoded], top_k: int) -> Iterator[Prediction]:
        """Small stages keep cores busier with a batch for each than with a share of every batch."""

        def start(batch: list[Decoded]) -> Callable[[], list[Prediction]]:
            return pool.submit(list, self._on_one_thread._in_order(batch, top_k)).result

        threads = self.device.threads
        with workers(threads, "offramp-stream") as pool:
            batches = batched(decoded, self.device.batch_size)
            yield from chain.from_iterable(collect(map(start, batches), ahead=2 * threads))

    @cached_property
    def _on_one_thread(self) -> "Model":
        """Sessions take their thread count when they open. The folder may be another by now."""
        with suppress(OfframpError, OSError):
            twin = Model(self.folder, replace(self.device, threads=1))
            if twin.stages == self.stages:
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

    def every_stage(self, images: list[NDArray[np.uint8]]) -> Iterator[StageOutput]:
        """Each stage's output for one batch of decoded images, with none leaving early."""
        self._refuse_after_fork()
        return run_every_stage(self._executor, [stage.from_image for stage in self.stages], images)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.folder, self.device)  # another process opens its own sessions

    def _check_known_answer(self) -> None:
        image = known_image(self.recipe.size)
        for count in self._executor.buckets:
            # Every other row differs, so that a kernel that mixes rows is caught too.
            batch = [~image if row % 2 else image for row in range(count)]
            self._compare_with_known(self.every_stage(batch))

    def _compare_with_known(self, outputs: Iterable[StageOutput]) -> None:
        for stage, output in zip(self.stages, outputs, strict=True):
            error = np.sqrt(np.mean((output.scores[::2] - stage.known_scores) ** 2, axis=1)).max()
            if not error <= stage.known_tolerance:
                raise ModelError(
                    f"{stage_path(self.folder, stage.stage)} gives the wrong answer for its known "
                    f"input on {self.device.kind}, in a batch of {len(output.scores)} (off by "
                    f"{error:.3g}, allowed {stage.known_tolerance:.3g}). "
                    "Try another ONNX Runtime version, or export with --precision fp32."
                )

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
    return Model(Path(folder), choose_device(device, threads, batch_size, Path(folder)))
