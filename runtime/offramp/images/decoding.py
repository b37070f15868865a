"""Decode a stream of images a little ahead of the network that consumes them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from offramp.errors import ImageError
from offramp.format.metadata import Recipe
from offramp.images.reading import ImageSource

Decoded = NDArray[np.uint8] | ImageError


def decode_all(
    sources: Iterable[ImageSource], recipe: Recipe, threads: int, ahead: int, bgr: bool = False
) -> Iterator[Decoded]:
    """Each source's pixels, or why it has none, in order. At most `ahead` are held at once."""

    def decode(source: ImageSource) -> Decoded:
        try:
            return recipe.read(source, bgr)
        except ImageError as error:
            return ImageError(str(error))  # without the traceback, which holds the file's bytes

    def start(source: ImageSource) -> Callable[[], Decoded]:
        if isinstance(source, str | bytes | os.PathLike):
            future: Future[Decoded] = pool.submit(decode, source)
            return future.result
        # A camera loop may refill the same array or PIL image, so take its pixels now.
        pixels = decode(source)
        snapshot = pixels if isinstance(pixels, ImageError) else pixels.copy()
        return lambda: snapshot

    with workers(threads, "offramp-decode") as pool:
        yield from collect(map(start, sources), ahead)


def collect[T](started: Iterable[Callable[[], T]], ahead: int) -> Iterator[T]:
    """The results of work in the order it was started, with at most `ahead` pieces under way."""
    pending: deque[Callable[[], T]] = deque()
    for result in started:
        pending.append(result)
        if len(pending) >= ahead:
            yield pending.popleft()()
    while pending:
        yield pending.popleft()()


@contextmanager
def workers(threads: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """A pool that drops its waiting work when the reader stops."""
    pool = ThreadPoolExecutor(threads, name)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
