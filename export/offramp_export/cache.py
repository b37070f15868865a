"""Work that a later export can reuse: features by image, and quantised networks.

An entry is a folder named by a digest of all that its contents depend on. Files appear in it
whole or not at all, so an interrupted export loses only the images that it had in hand.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from offramp.errors import UsageError

DEFAULT_GIGABYTES = 10
HASH = np.dtype("S32")
_ENTRY_SUFFIX = ".entry"  # only such folders are ever deleted, wherever the cache is pointed


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def entry(self, *key: object) -> Path:
        folder = self._root / f"{digest_of(*key)}{_ENTRY_SUFFIX}"
        folder.mkdir(exist_ok=True)
        os.utime(folder)
        return folder

    def trim(self, limit: float) -> None:
        """Delete the least recently used entries until the rest fit in `limit` bytes."""
        total = 0
        for folder in sorted(self._root.glob(f"*{_ENTRY_SUFFIX}"), key=os.path.getmtime)[::-1]:
            total += sum(file.stat().st_size for file in folder.iterdir())
            if total > limit:
                shutil.rmtree(folder)


@contextmanager
def open_cache() -> Iterator[Cache]:
    """The user's cache. The last export to finish trims it, so none loses files it still needs."""
    root = Path(os.environ.get("OFFRAMP_CACHE") or platformdirs.user_cache_dir("offramp"))
    try:
        limit = float(os.environ.get("OFFRAMP_CACHE_GB", DEFAULT_GIGABYTES)) * 1e9
    except ValueError as error:
        raise UsageError("OFFRAMP_CACHE_GB must be a number of gigabytes.") from error
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # features say much about the images
    cache, gate, lease = Cache(root), FileLock(root / "gate"), root / f"{uuid.uuid4().hex}.lease"
    in_use = FileLock(lease)
    with gate:
        in_use.acquire()
    try:
        yield cache
    finally:
        with gate, suppress(Timeout):
            in_use.release()
            for other in root.glob("*.lease"):
                with FileLock(other, timeout=0):  # free once its export has ended, or was killed
                    pass
                other.unlink(missing_ok=True)
            cache.trim(limit)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` if the block succeeds."""
    scratch = path.with_name(f"{uuid.uuid4().hex}.part")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


class FeatureTable:
    """One exit's features, by image hash. Rows are float16 fractions of their largest value."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def known(self) -> set[bytes]:
        return {image for shard in self._shards() for image in shard["hash"].tolist()}

    def add(self, hashes: Sequence[bytes], features: NDArray[np.float32]) -> None:
        fields = [("hash", HASH), ("scale", np.float32), ("row", np.float16, features.shape[1:])]
        shard = np.empty(len(hashes), fields)
        shard["hash"] = hashes
        shard["scale"] = np.abs(features).max(axis=1).clip(np.finfo(np.float32).tiny)
        shard["row"] = features / shard["scale"][:, np.newaxis]
        path = self._folder / f"{uuid.uuid4().hex}.npy"
        with writing(path) as scratch, scratch.open("wb") as file:
            np.save(file, shard)

    def read(self, hashes: Sequence[bytes]) -> NDArray[np.float32]:
        rows = {image: row for row, image in enumerate(hashes)}
        features, found = None, np.zeros(len(hashes), bool)
        for shard in self._shards():
            if features is None:
                features = np.empty((len(hashes), shard["row"].shape[1]), np.float32)
            targets = np.array([rows.get(image, -1) for image in shard["hash"].tolist()])
            wanted, targets = shard[targets >= 0], targets[targets >= 0]
            features[targets] = wanted["row"] * wanted["scale"][:, np.newaxis]
            found[targets] = True
        assert features is not None and found.all(), "features are extracted before they are read"
        return features

    def _shards(self) -> Iterator[NDArray[Any]]:
        for path in self._folder.glob("*.npy"):
            try:
                yield np.load(path, mmap_mode="r")
            except (ValueError, EOFError):  # cut short by a power failure: compute it again
                path.unlink()
