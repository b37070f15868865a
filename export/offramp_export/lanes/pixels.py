"""The export's images, decoded once and then kept in a temporary file."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from offramp.data.datasets import Dataset
from offramp.devices.choosing import Device
from offramp.format.metadata import Recipe
from offramp_calibrate.samples import Picture, read_pictures

Pixels = NDArray[np.uint8]


class PixelStore:
    """Many threads may read from it."""

    def __init__(self, file: IO[bytes], recipe: Recipe, device: Device) -> None:
        self.size = recipe.size
        self._file, self._recipe, self._device = file, recipe, device
        self._offsets: dict[bytes, int] = {}
        self._lock = threading.Lock()

    def read(
        self, labelled: Dataset | None, unlabelled: str | os.PathLike[str] | None = None
    ) -> list[Picture]:
        """As `read_pictures`."""
        return read_pictures(labelled, unlabelled, self._recipe, self._device, self._keep)

    def __getitem__(self, picture: Picture) -> Pixels:
        with self._lock:
            self._file.seek(self._offsets[picture.hash])
            content = self._file.read(self.size[0] * self.size[1] * 3)
        return np.frombuffer(content, np.uint8).reshape(*self.size, 3)

    def _keep(self, digest: bytes, pixels: Pixels) -> None:
        with self._lock:
            if digest not in self._offsets:
                self._offsets[digest] = self._file.seek(0, os.SEEK_END)
                self._file.write(pixels.data)


@contextmanager
def open_pixel_store(folder: Path, recipe: Recipe, device: Device) -> Iterator[PixelStore]:
    """`folder` should be on a disk: the system's temporary folder is often in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        yield PixelStore(file, recipe, device)
