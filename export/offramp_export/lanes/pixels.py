"""The export's images, decoded once and then kept in a temporary file."""

import copy
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from offramp.data.datasets import Dataset
from offramp.devices.choosing import Device
from offramp.format.metadata import Recipe
from offramp_calibrate.samples import Picture, decode_again, read_pictures
from offramp_export.cache import Cache

Pixels = NDArray[np.uint8]


class PixelStore:
    """Many threads may read from it."""

    def __init__(self, file: IO[bytes], cache: Cache, recipe: Recipe, device: Device) -> None:
        self.size = recipe.size
        self._file, self._cache, self._recipe, self._device = file, cache, recipe, device
        self._offsets: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def read(self, labelled: Dataset | None, unlabelled: Sequence[Path] = ()) -> list[Picture]:
        """As `read_pictures`."""
        return read_pictures(labelled, unlabelled, self._recipe, self._device, self._keep)

    def again(
        self, pictures: Sequence[Picture], recipe: Recipe
    ) -> tuple[PixelStore, list[Picture]]:
        """A store of the same pictures at a larger size, in the same file."""
        store, found = copy.copy(self), []
        store.size, store._recipe = recipe.size, recipe
        for old, pixels in decode_again(pictures, recipe, self._device):
            found.append(replace(Picture.of(old.path, pixels, old.label), groups=old.groups))
            store._keep(found[-1].hash, pixels)
        return store, found

    def __getitem__(self, picture: Picture) -> Pixels:
        with self._lock:
            self._file.seek(self._offsets[picture.hash])
            content = self._file.read(self.size[0] * self.size[1] * 3)
        return np.frombuffer(content, np.uint8).reshape(*self.size, 3)

    def _keep(self, digest: bytes, pixels: Pixels) -> None:
        with self._lock, self._cache.naming_the_disk():
            if digest not in self._offsets:
                self._offsets[digest] = self._file.seek(0, os.SEEK_END)
                self._file.write(pixels.data)
                self._file.flush()


@contextmanager
def open_pixel_store(cache: Cache, recipe: Recipe, device: Device) -> Iterator[PixelStore]:
    """It lies in the cache, since the system's temporary folder is often in memory."""
    with cache.naming_the_disk():
        file = tempfile.TemporaryFile(dir=cache.root)  # noqa: SIM115
    try:
        yield PixelStore(file, cache, recipe, device)
    finally:
        with suppress(OSError):  # closing repeats a write that the disk has refused
            file.close()
