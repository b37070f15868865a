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
from offramp.files import writing

DEFAULT_GIGABYTES = 10
HASH = np.dtype("S32")
_ENTRY_SUFFIX = ".entry"  # only such folders are ever deleted, wherever the cache is pointed


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root

    def entry(self, *key: object) -> Path:
        folder = self.root / f"{digest_of(*key)}{_ENTRY_SUFFIX}"
        folder.mkdir(exist_ok=True)
        os.utime(folder)
        return folder

    def trim(self, limit: float) -> None:
        """Delete the least recently used entries until the rest fit in `limit` bytes."""
        total = 0
        for folder in sorted(self.root.glob(f"*{_ENTRY_SUFFIX}"), key=os.path.getmtime)[::-1]:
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


class FeatureTable:
    """One exit's features, by image hash.

    A shard holds each row's difference from their mean in float16, and then that mean in float32.
    What sets images apart thus keeps its precision, however alike they are.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def known(self) -> set[bytes]:
        return {image for shard, _ in self._shards() for image in shard["hash"].tolist()}

    def add(self, hashes: Sequence[bytes], features: NDArray[np.float32]) -> None:
        mean = features.mean(axis=0, dtype=np.float32)
        fields = [("hash", HASH), ("scale", np.float32), ("row", np.float16, mean.shape)]
        shard, differences = np.empty(len(hashes), fields), features - mean
        shard["hash"] = hashes
        shard["scale"] = np.abs(differences).max(axis=1).clip(np.finfo(np.float32).tiny)
        shard["row"] = differences / shard["scale"][:, np.newaxis]
        path = self._folder / f"{uuid.uuid4().hex}.npy"
        with writing(path, durable=False) as scratch, scratch.open("wb") as file:
            np.save(file, shard)
            file.write(mean.tobytes())

    def read(self, hashes: Sequence[bytes]) -> NDArray[np.float32]:
        rows = {image: row for row, image in enumerate(hashes)}
        features, found = None, np.zeros(len(hashes), bool)
        for shard, mean in self._shards():
            if features is None:
                features = np.empty((len(hashes), len(mean)), np.float32)
            targets = np.array([rows.get(image, -1) for image in shard["hash"].tolist()])
            wanted, targets = shard[targets >= 0], targets[targets >= 0]
            features[targets] = wanted["row"] * wanted["scale"][:, np.newaxis] + mean
            found[targets] = True
        assert features is not None and found.all(), "features are extracted before they are read"
        return features

    def _shards(self) -> Iterator[tuple[NDArray[Any], NDArray[np.float32]]]:
        for path in self._folder.glob("*.npy"):
            try:
                shard = np.load(path, mmap_mode="r")
                mean = np.fromfile(path, np.float32, offset=shard.offset + shard.nbytes)
                yield shard, mean.reshape(shard["row"].shape[1:])
            except (ValueError, EOFError):  # cut short by a power failure: compute it again
                path.unlink()
