"""Find images and their labels in folders and lists, without decoding them."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from offramp.data_lists import Row, read_list
from offramp.errors import DataError
from offramp.images import is_image_file

Purpose: TypeAlias = Literal["fit", "calibrate", "evaluate"]

_SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_PREFERRED_SPLITS = {"fit": ["train"], "calibrate": ["val"], "evaluate": ["test", "val", "train"]}
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """Parallel lists. Images of one group (a patient, a part) belong on one side of any split."""

    paths: list[Path]
    labels: list[str]
    groups: list[str | None]

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels))


def read_dataset(data: str | os.PathLike[str], purpose: Purpose) -> Dataset:
    """Read a folder of class folders, the split of a root that suits `purpose`, or a CSV list."""
    source = Path(data)
    try:
        rows = list(_read_folder(source, purpose) if source.is_dir() else read_list(source))
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename or source}: {error.strerror}. "
            "Give a folder of class folders, or a CSV list with 'path' and 'label' columns."
        ) from error
    if not rows:
        raise DataError(f"{source} holds no labelled images.")
    dataset = Dataset(
        paths=[row.path for row in rows],
        labels=[_composed(row.label) for row in rows],
        groups=[row.group and _composed(row.group) for row in rows],
    )
    _check_one_label_each(dataset)
    return dataset


def check_trainable(labels: Sequence[str]) -> None:
    """Raise DataError unless there are two classes or more, each with two images or more."""
    counts = Counter(labels)
    if len(counts) < 2:
        found = f"only one class, {labels[0]!r}" if counts else "no readable images"
        raise DataError(f"The data has {found}. At least two classes are needed.")
    if lonely := sorted(label for label, count in counts.items() if count == 1):
        raise DataError(f"Only one image in {_name_classes(lonely)}. Add more, or remove it.")


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Yield files as given, even missing ones, and the images under folders in sorted order."""
    walker = _Walker()
    for path in map(Path, paths):
        yield from walker.images(path) if os.path.isdir(path) else [path]
    walker.report()


class _Walker:
    """Lists folders in sorted order, following links and counting the litter that it skips."""

    def __init__(self) -> None:
        self.skipped = 0

    def children(self, folder: Path) -> Iterator[tuple[Path, bool]]:
        """Yield each subfolder and image, and whether it is a folder."""
        with os.scandir(folder) as scan:
            entries = sorted(scan, key=lambda entry: (_composed(entry.name), entry.name))
        for entry in entries:
            path = folder / entry.name
            if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                self.skipped += 1
            elif (is_folder := os.path.isdir(path)) or is_image_file(path):
                yield path, is_folder
            else:
                self.skipped += 1

    def images(self, folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
        seen = set() if seen is None else seen
        if folder.resolve() in seen:
            return
        seen.add(folder.resolve())
        for path, is_folder in self.children(folder):
            yield from self.images(path, seen) if is_folder else [path]

    def report(self) -> None:
        if self.skipped:
            logger.info("Skipped %d hidden or non-image entries.", self.skipped)


def _read_folder(root: Path, purpose: Purpose) -> Iterator[Row]:
    walker = _Walker()
    folders = [path for path, is_folder in walker.children(root) if is_folder]
    splits = {_SPLITS[f.name.lower()]: f for f in folders if f.name.lower() in _SPLITS}
    if "train" in splits and len(splits) > 1:
        root = next(splits[name] for name in _PREFERRED_SPLITS[purpose] if name in splits)
        folders = [path for path, is_folder in walker.children(root) if is_folder]
    for folder in folders:
        paths = list(walker.images(folder, {root.resolve()}))
        if not paths and purpose == "fit":
            raise DataError(f"The class folder {folder} holds no images. Add some, or remove it.")
        yield from (Row(path, folder.name, None) for path in paths)
    walker.report()


def _check_one_label_each(dataset: Dataset) -> None:
    first_labels: dict[str, str] = {}
    for path, label in zip(dataset.paths, dataset.labels, strict=True):
        first = first_labels.setdefault(os.path.realpath(path), label)
        if first != label:
            raise DataError(f"{path} is under two labels, {first!r} and {label!r}. Keep one.")


def _name_classes(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"class{'es' * (len(names) > 1)} {', '.join(map(repr, names[:5]))}{more}"


def _composed(name: str) -> str:
    """Give an accented name one spelling: macOS stores the letter and its accent apart."""
    return unicodedata.normalize("NFC", name)
