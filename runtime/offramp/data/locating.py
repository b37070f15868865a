"""Find the files that a list names, though it may leave out their folder or their extension."""

import ntpath
import os
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from offramp.data.splits import split_of
from offramp.data.walking import Walker, one_spelling
from offramp.errors import DataError

FOLDERS_OF_LISTS = {"meta", "metadata", "annotations", "labels", "lists", "splits"}


class _Completion(NamedTuple):
    """What must be put before and after a cell to make it a file's path."""

    folder: str
    suffix: str


def locate(cells: list[str], file: Path, split: str | None, walker: Walker) -> list[Path]:
    """Resolve paths against the list's folder. One that leads nowhere stays as it was written."""
    folder = file.parent
    names = [cell.replace("\\", "/") for cell in cells]
    paths = [folder / name for name in names]
    if os.name != "nt":
        paths = _moved_from_windows(cells, folder) or paths
    paths = [_spelled_as_on_disk(path) for path in paths]
    if not paths or any(map(os.path.isfile, paths)):
        return paths
    if folder.name.lower() in FOLDERS_OF_LISTS:
        folder = folder.parent
    found = _completed(names, folder, split or split_of(file.stem) or "train", walker)
    return [found.get(name, path) for name, path in zip(names, paths, strict=True)]


def _completed(names: list[str], folder: Path, split: str, walker: Walker) -> dict[str, Path]:
    """The completion that finds the most files goes first, in the list's own split if it can.

    Another is used too only if it finds none of the same names. So a missing train/7.jpg is never
    taken for test/7.jpg, while images that are spread over several folders are all found.
    """
    by_completion = _completions(names, folder, walker)

    def rank(completion: _Completion) -> tuple[bool, int]:
        splits = {split_of(part) for part in completion.folder.split("/")} - {None}
        return not splits or split in splits, len(by_completion[completion])

    found: dict[str, Path] = {}
    source: dict[str, _Completion] = {}
    for completion in sorted(by_completion, key=rank, reverse=True):
        files = by_completion[completion]
        if not (shared := [name for name in files if name in found]):
            found |= files
            source |= dict.fromkeys(files, completion)
        elif rank(source[name := shared[0]]) == rank(completion):
            raise DataError(
                f"{name!r} may be {found[name]} or {files[name]}; choose the files with --include"
            )
    return found


def _completions(
    names: list[str], folder: Path, walker: Walker
) -> dict[_Completion, dict[str, Path]]:
    wanted = defaultdict(list)
    for name in names:
        wanted[one_spelling(name.removeprefix("./").lstrip("/"))].append(name)
    files: dict[_Completion, dict[str, Path]] = defaultdict(dict)
    for path in walker.images(folder):
        parts = one_spelling(path.relative_to(folder).as_posix()).split("/")
        for start in range(len(parts)):
            for suffix in {"", path.suffix}:
                for name in wanted.get("/".join(parts[start:]).removesuffix(suffix), ()):
                    files[_Completion("/".join(parts[:start]), suffix)][name] = path
    return files


def _moved_from_windows(cells: list[str], folder: Path) -> list[Path] | None:
    r"""Map C:\data\cat\1.jpg to cat/1.jpg beside the list.

    Every row loses the same prefix, so a missing file is never taken for a namesake elsewhere.
    """
    originals = [PureWindowsPath(cell) for cell in cells]
    drives = {path.anchor.lower() for path in originals}
    if len(drives) != 1 or not originals[0].drive or not originals[0].root:
        return None
    shared = PureWindowsPath(ntpath.commonpath([path.parent for path in originals]))
    for prefix in range(1, len(shared.parts) + 1):
        paths = [folder.joinpath(*path.parts[prefix:]) for path in originals]
        if any(map(os.path.exists, paths)):
            return paths
    return None


def _spelled_as_on_disk(path: Path) -> Path:
    """Find an accented name in either Unicode form: macOS and spreadsheets differ in theirs."""
    if str(path).isascii():
        return path
    forms = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, (path, *forms)), path)
