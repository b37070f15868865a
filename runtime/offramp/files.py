"""Files that appear whole or not at all, and the cause when a disk will not take them."""

import errno
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from offramp.errors import DiskError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


def raise_if_forbidden(path: Path) -> None:
    """Call it before reporting a path as missing, since `Path.exists` says no to both."""
    try:
        path.stat()
    except PermissionError:
        raise
    except OSError, ValueError:
        pass


@contextmanager
def naming_the_disk(path: Path, setting: str) -> Iterator[None]:
    """For a block that writes at or under `path`, which `setting` can move."""
    try:
        yield
    except OSError as error:
        named = Path(os.fsdecode(error.filename2 or error.filename or path)).absolute()
        near = path.absolute()
        is_draft = named.is_relative_to(near.parent) and "offramp-" in str(named)
        is_here = is_draft or named.is_relative_to(near) or near.is_relative_to(named)
        if error.errno not in _DISK_FAULTS or not is_here:
            raise
        raise DiskError(
            f"Cannot write {path}: {error.strerror}. Mend that, or set {setting} to another place."
        ) from error


@contextmanager
def writing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place if the block succeeds.

    A `durable` file is on the disk before that, so a power failure cannot leave half of it.
    """
    _sweep(path.parent)
    scratch = path.with_name(f".offramp-{uuid.uuid4().hex}.part")
    try:
        with scratch.open("xb") as claimed:
            with suppress(OSError):  # a file system without locks, where nothing is swept either
                _lock(claimed)
            yield scratch
            if durable:
                flush_to_disk(scratch)
            if sys.platform == "win32":  # which cannot rename an open file
                claimed.close()
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _sweep(folder: Path) -> None:
    """Delete the scratch files of writers that were killed. A live one holds a lock on its own."""
    for path in folder.glob(".offramp-*.part"):
        with suppress(OSError):
            with path.open("r+b") as file:
                _lock(file)
            path.unlink()


def _lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":  # there, an open file cannot be deleted anyway
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
