"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def writing(path: Path, durable: bool = True) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place if the block succeeds.

    A `durable` file is on the disk before that, so a power failure cannot leave half of it.
    """
    scratch = path.with_name(f".offramp-{uuid.uuid4().hex}.part")
    try:
        yield scratch
        if durable:
            flush_to_disk(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
