"""Find images and their labels in folders and lists, without decoding them."""

import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from offramp.data.lists import Row, read_list
from offramp.errors import DataError
from offramp.images.reading import is_image_file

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
    if data == "":  # an unset shell variable, which Path would take for the current folder
        raise DataError("The path of the data is empty. Give a folder or a CSV list.")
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
        labels=[_one_spelling(row.label) for row in rows],
        groups=[row.group and _one_spelling(row.group) for row in rows],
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
        raise DataError(
            f"Only one image is labelled {_name_some(lonely)}. Add images, or remove the class."
        )


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Iterator[Path]:
    """Yield files as given, even missing ones, and the images under folders in sorted order."""
    walker = _Walker()
    for path in map(Path, paths):
        yield from walker.images(path, seen=set()) if _is_folder(path) else [path]
    walker.report()


class _Walker:
    """Lists folders in sorted order, following links and counting the litter that it skips."""

    def __init__(self) -> None:
        self.skipped = 0

    def children(self, folder: Path) -> Iterator[Path]:
        """List a folder now, and yield its subfolders and images as they are asked for."""
        entries = sorted(folder.iterdir(), key=lambda path: (_one_spelling(path.name), path.name))
        return filter(self._keep, entries)

    def images(self, folder: Path, seen: set[Path]) -> Iterator[Path]:
        """Yield the images under a folder. `seen` holds the real paths of the folders walked."""
        if (real := folder.resolve()) in seen:
            return
        seen.add(real)
        try:
            children = self.children(folder)
        except OSError:
            yield folder  # whoever reads it reports the cause, and a long run goes on
            return
        for path in children:
            yield from self.images(path, seen) if _is_folder(path) else [path]

    def report(self) -> None:
        if self.skipped:
            logger.info("Hidden or non-image entries skipped: %d", self.skipped)

    def _keep(self, path: Path) -> bool:
        if path.name.startswith(".") or path.name.lower() in _LITTER:
            keep = False
        elif _is_folder(path):
            keep = not _leads_up(path)
        else:  # a broken link may stand for a whole folder, so it is kept to be reported
            keep = is_image_file(path) or not os.path.exists(path)  # noqa: PTH110
        self.skipped += not keep
        return keep


def _read_folder(root: Path, purpose: Purpose) -> Iterator[Row]:
    root = _choose_split(root, purpose)
    walker = _Walker()
    folders: list[Path] = []
    loose: list[Path] = []
    for path in walker.children(root):
        (folders if _is_folder(path) else loose).append(path)
    if not folders:
        raise DataError(
            f"{root} has no class folders. Put each class's images in a folder with its name, "
            "or give a CSV list with 'path' and 'label' columns."
        )
    if loose:
        logger.warning("Left out, as in no class folder: %s", _name_some(list(map(str, loose))))
    for folder in folders:
        if folder.name != folder.name.encode(errors="replace").decode():
            raise DataError(f"The name of class folder {str(folder)!a} is not UTF-8. Rename it.")
        paths = list(walker.images(folder, seen=set()))
        if not paths and purpose == "fit":
            raise DataError(f"The class folder {folder} holds no images. Add some, or remove it.")
        yield from (Row(path, folder.name, None) for path in paths)
    walker.report()


def _choose_split(root: Path, purpose: Purpose) -> Path:
    """Return the split that suits `purpose`, or `root` itself if its folders are classes."""
    folders = list(filter(_is_folder, _Walker().children(root)))
    named = [folder for folder in folders if folder.name.lower() in _SPLITS]
    splits = {_SPLITS[folder.name.lower()]: folder for folder in reversed(named)}
    # A lone `train` beside `bus` and `car` is a class, and so is `valid` beside `invalid`.
    if len(splits) < 2 and not (named and named == folders and _has_subfolders(named[0])):
        return root
    for name in _PREFERRED_SPLITS[purpose]:
        if name in splits:
            logger.info("Reading %s", splits[name])
            return splits[name]
    raise DataError(
        f"{root} has no {_PREFERRED_SPLITS[purpose][0]}/ folder to {purpose} on. "
        f"Add it, or name the folder to use, such as {named[0]}."
    )


def _has_subfolders(folder: Path) -> bool:
    return any(map(_is_folder, _Walker().children(folder)))


def _leads_up(path: Path) -> bool:
    """Tell whether a link points at a folder above itself, and so at other classes or splits."""
    return path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path.is_dir raises on a forbidden or long path)


def _check_one_label_each(dataset: Dataset) -> None:
    first_labels: dict[str, str] = {}
    for path, label in zip(dataset.paths, dataset.labels, strict=True):
        try:
            first = first_labels.setdefault(os.path.realpath(path), label)
        except UnicodeEncodeError:
            raise DataError(f"This locale cannot spell {str(path)!a}. Set PYTHONUTF8=1.") from None
        if first != label:
            raise DataError(f"{path} is under two labels, {first!r} and {label!r}. Keep one.")


def _name_some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _one_spelling(name: str) -> str:
    """Spell alike what looks alike: macOS stores accents apart, and pasted text has odd spaces."""
    return unicodedata.normalize("NFC", name).replace("\N{NO-BREAK SPACE}", " ")
