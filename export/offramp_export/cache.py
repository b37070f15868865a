"""Work that a later export can reuse: features by image, and converted networks.

An entry is a folder named by a digest of all that its contents depend on. Files appear in it
whole or not at all, and have a checksum in their name, so that a damaged one is made again.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from offramp.errors import UsageError
from offramp.files import naming_the_disk, writing

log = logging.getLogger(__name__)

DEFAULT_GIGABYTES = 10
# Only folders with these endings are ever deleted, wherever the cache is pointed.
_ENTRY_SUFFIX, _SCRATCH_SUFFIX = ".entry", ".offramp-scratch"


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.checked: set[Path] = set()

    def entry(self, *key: object) -> Entry:
        folder = self.root / f"{digest_of(*key)}{_ENTRY_SUFFIX}"
        with self.naming_the_disk():
            folder.mkdir(exist_ok=True)
            os.utime(folder)
        return Entry(self, folder)

    def naming_the_disk(self) -> AbstractContextManager[None]:
        return naming_the_disk(self.root, "OFFRAMP_CACHE")

    @contextmanager
    def scratch(self) -> Iterator[str]:
        """A temporary folder on a disk: the system's is often in memory."""
        with (
            self.naming_the_disk(),
            tempfile.TemporaryDirectory(_SCRATCH_SUFFIX, dir=self.root) as folder,
        ):
            yield folder

    def trim(self, limit: float) -> None:
        """Delete the least recently used entries until the rest fit in `limit` bytes."""
        total = 0
        for folder in sorted(self.root.glob(f"*{_ENTRY_SUFFIX}"), key=os.path.getmtime)[::-1]:
            total += sum(file.stat().st_size for file in folder.iterdir())
            if total > limit:
                shutil.rmtree(folder)
        for folder in self.root.glob(f"*{_SCRATCH_SUFFIX}"):  # of an export that was killed
            shutil.rmtree(folder)


class Entry:
    def __init__(self, cache: Cache, folder: Path) -> None:
        self._cache, self.folder = cache, folder

    def files(self, name: str) -> list[Path]:
        """The intact files whose names match a glob."""
        paths = sorted(self.folder.glob(f"[!.]*-{name}"))
        for path in set(paths) - self._cache.checked:
            with suppress(FileNotFoundError):  # another export has just found it damaged
                if path.name.startswith(f"{_checksum(path)}-"):
                    self._cache.checked.add(path)
                else:
                    log.warning("%s is damaged, so it is computed again.", path)
                    path.unlink()
        return [path for path in paths if path in self._cache.checked]

    def add(self, name: str, write: Callable[[Path], object]) -> Path:
        unsealed = self.folder / f".{uuid.uuid4().hex}"
        with self._cache.naming_the_disk():
            with writing(unsealed, durable=False) as scratch:
                write(scratch)
                path = self.folder / f"{_checksum(scratch)}-{name}"
            unsealed.replace(path)
        self._cache.checked.add(path)
        return path

    def file(self, name: str, write: Callable[[Path], object]) -> Path:
        """It is written only if there is no intact one."""
        return next(iter(self.files(name)), None) or self.add(name, write)


def _checksum(path: Path) -> str:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            total = zlib.crc32(piece, total)
    return f"{total:08x}"


@contextmanager
def open_cache() -> Iterator[Cache]:
    """The user's cache. The last export to finish trims it, so none loses files it still needs."""
    root = Path(os.environ.get("OFFRAMP_CACHE") or platformdirs.user_cache_dir("offramp"))
    try:
        limit = float(os.environ.get("OFFRAMP_CACHE_GB", DEFAULT_GIGABYTES)) * 1e9
    except ValueError as error:
        raise UsageError("OFFRAMP_CACHE_GB must be a number of gigabytes.") from error
    cache, lease = Cache(root), root / f"{uuid.uuid4().hex}.lease"
    with cache.naming_the_disk():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # features say much about the images
        gate, in_use = FileLock(root / "gate"), FileLock(lease)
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
