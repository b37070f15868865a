"""Write a model folder beside its target, and move it into place whole."""

import ctypes
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from offramp.errors import ModelError, UsageError
from offramp.files import flush_to_disk, naming_the_disk
from offramp.format.folder import CALIBRATION, WEIGHTS
from offramp.format.stage_files import read_stage

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from renameat2(2)


def check_target(target: Path) -> None:
    """Refuse to replace anything but an empty folder or a model, or to write where it will fail."""
    parent = next((folder for folder in target.resolve().parents if folder.exists()), target)
    if os.path.ismount(target.resolve()) or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UsageError(
            f"A model is written beside its place and then moved in, which {parent} does not allow "
            f"for {target}. Set --out to a place inside a folder that you can write to."
        )
    if Path.cwd().is_relative_to(target.resolve()):
        raise UsageError(f"{target} would be replaced while you are in it. Run this from outside.")
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    for path in target.glob("stage_*.onnx"):
        with suppress(ModelError):
            read_stage(path)
            return
    raise UsageError(
        f"{target} exists and is not an Offramp model, so it is left alone. Choose another --out."
    )


@contextmanager
def publishing(target: Path, check: Callable[[Path], object] = check_target) -> Iterator[Path]:
    """Yield an empty folder that replaces `target` if that passes `check` and the block succeeds.

    Files that the user keeps in the old model's folder stay there.
    """
    target = target.resolve()
    draft, old = (target.with_name(f".{target.name}.offramp-{end}") for end in ("draft", "old"))
    name = hashlib.sha256(os.fsencode(target)).hexdigest()[:16]
    lock = FileLock(Path(tempfile.gettempdir(), f"offramp-{name}.lock"), mode=0o666)
    with lock, naming_the_disk(target, "--out"):
        if old.exists() and not target.exists():
            old.rename(target)  # a run was killed between the two renames of `_swap`
        check(target)
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            for path in draft.iterdir():
                flush_to_disk(path)
            if target.exists():
                _keep_strangers(target, draft)
                _swap(draft, target, old)
            else:
                draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _keep_strangers(target: Path, draft: Path) -> None:
    def ours(folder: str, names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if Path(folder) == target
            and (name in (WEIGHTS, CALIBRATION) or re.fullmatch(r"stage_\d+\.onnx", name))
        ]

    shutil.copytree(
        target, draft, symlinks=True, ignore=ours, copy_function=_link_or_copy, dirs_exist_ok=True
    )


def _link_or_copy(source: str, target: str) -> None:
    """A link costs no space, and a program that has the file open keeps writing to it."""
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        shutil.copy2(source, target)


def _swap(draft: Path, target: Path, old: Path) -> None:
    """Exchange two folders, in one step where the system can."""
    exchange = sys.platform == "linux" and getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(draft), _AT_FDCWD, os.fsencode(target))
    if exchange and exchange(*paths, _RENAME_EXCHANGE) == 0:
        return
    target.rename(old)
    try:
        draft.rename(target)
    except BaseException:
        old.rename(target)
        raise
    old.rename(draft)
