"""Tell what the folders of a data set are: wrappers, splits, classes, or the files of a list."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from offramp.data.lists import NoLabels, Row, read_list
from offramp.data.locating import FOLDERS_OF_LISTS
from offramp.data.splits import PREFERRED_SPLITS, Purpose, split_name, split_of
from offramp.data.tables import ARCHIVE_SUFFIXES, LIST_SUFFIXES
from offramp.data.walking import Walker, one_spelling
from offramp.errors import DataError, name_some
from offramp.format.folder import stage_path
from offramp.images.reading import is_image_file

logger = logging.getLogger(__name__)

_MOST_TEXTS = 20  # more are captions or boxes, one for each image
_AGREEING = 0.8  # of a list's rows, which must have their folder's usual label


@dataclass(frozen=True)
class Layout:
    purpose: Purpose
    walker: Walker
    classes: Collection[str] = ()  # a model's; a folder with such a name is surely a class
    out: Path | None = None  # where a model is to be written

    def rows(self, root: Path) -> list[Row]:
        folders = self.walker.folders(root)
        if self._has_a_class(folders):
            return self._class_rows(root, folders)
        if splits := self._splits(root, folders):
            return self._split_rows(root, splits)
        if len(folders) > 1:
            inner = [folder for folder in folders if self._holds_a_data_set(folder)]
            if inner[1:]:
                raise DataError(
                    f"{inner[0]} and {inner[1]} each hold a data set. Name one of them."
                )
            return self.rows(inner[0]) if inner else self._class_rows(root, folders)
        if lists := self._lists(_list_files(root)):
            return self._of_split_folder(root, self._only(lists))
        if folders and (self.walker.folders(folders[0]) or _list_files(folders[0])):
            return self.rows(folders[0])  # what unpacking an archive leaves
        return self._class_rows(root, folders)

    def _has_a_class(self, folders: Sequence[Path]) -> bool:
        return any(one_spelling(x.name) in self.classes and not split_of(x.name) for x in folders)

    def _holds_a_data_set(self, folder: Path) -> bool:
        """Whether it wraps splits that have classes or lists, and so is no class itself."""
        while len(inner := self.walker.folders(folder)) == 1 and not split_of(inner[0].name):
            folder = inner[0]
        training = self._splits(folder, inner).get("train", []) if inner else []
        return any(self.walker.folders(x)[1:] or _list_files(x) for x in training)

    def _of_split_folder(self, root: Path, rows: list[Row]) -> list[Row]:
        """One list may label the images of several splits, each in a folder of its own."""
        by_split = defaultdict(list)
        for row in (row for row in rows if root in row.path.parents):
            names = filter(None, map(split_name, row.path.relative_to(root).parts[:-1]))
            by_split[next((name.split for name in names if not name.rest), None)].append(row)
        if len(by_split) < 2 or None in by_split:
            return rows
        return next(filter(None, map(by_split.get, PREFERRED_SPLITS[self.purpose])), [])

    def _splits(self, root: Path, folders: Sequence[Path]) -> dict[str, list[Path]]:
        """The folders of each split, or none if they are not splits.

        A lone `train` beside `bus` is a class, and so are `bullet_train` and `test_tube`.
        """
        named = {folder: name for folder in folders if (name := split_name(folder.name))}
        by_rest: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for folder, name in named.items():
            by_rest[name.rest][name.split].append(folder)
        if pairs := [rest for rest, splits in by_rest.items() if len(splits) > 1]:
            return by_rest[min(pairs, key=len)]
        others = [folder for folder in folders if folder not in named]
        hold_classes = any(len(self.walker.folders(x)) > bool(others) for x in named)
        are_listed = any(split_of(file.stem) for file in _list_files(root))
        splits = defaultdict(list)
        # Among classes that have subfolders, one that is named like a split is no exception.
        if (hold_classes and not any(map(self.walker.folders, others))) or (
            not others and (are_listed or any(map(_list_files, named)))
        ):
            for folder, name in named.items():
                splits[name.split].append(folder)
        return splits

    def _split_rows(self, root: Path, splits: Mapping[str, Sequence[Path]]) -> list[Row]:
        failures, wanted = [], PREFERRED_SPLITS[self.purpose]
        for split in wanted:
            try:
                if rows := self._rows_of_split(root, split, splits.get(split, ())):
                    return rows
            except NoLabels as error:
                failures.append(error)
        example = next(iter(splits.values()))[0]
        raise next(iter(failures), None) or DataError(
            f"{root} has no {wanted[0]}/ folder to {self.purpose} on. "
            f"Add it, or name the folder to use, such as {example}."
        )

    def _rows_of_split(self, root: Path, split: str, folders: Sequence[Path]) -> list[Row]:
        if folders[1:]:
            raise DataError(
                f"Either {folders[0]} or {folders[1]} may be the {split} split. Name one of them."
            )
        own_lists = [file for file in _list_files(root) if split_of(file.stem) == split]
        if not folders:
            return self._only(self._lists(own_lists))
        (folder,) = folders
        try:
            rows = self.rows(folder)
            # Keras's loaders make people put unlabelled images in a folder such as test/unknown.
            labels = {one_spelling(row.label) for row in rows}
            if self.classes and len(labels) == 1 and labels.isdisjoint(self.classes):
                raise NoLabels(
                    f"{folder} has only the class {labels.pop()!r}, which the model lacks."
                )
        except NoLabels:  # they may be in a list beside it, which may also hold the other splits'
            shared = self._lists([x for x in _list_files(root) if not split_of(x.stem)])
            inside = {x: [row for row in shared[x] if folder in row.path.parents] for x in shared}
            if rows := self._only(self._lists(own_lists) or {x: y for x, y in inside.items() if y}):
                return rows
            self._explain_lists(own_lists)
            raise
        logger.info("Reading %s", folder)
        return rows

    def _lists(self, files: Sequence[Path], guessing: bool = True) -> dict[Path, list[Row]]:
        """The lists that label images which exist, of the best split that has any."""
        named = {split_of(file.stem) for file in files} - {None}
        # A list of one split is all that there is to read; of several, the purpose chooses.
        for split in (*PREFERRED_SPLITS[self.purpose], None, *(named if len(named) == 1 else ())):
            lists = {}
            for file in (file for file in files if split_of(file.stem) == split):
                with suppress(DataError):  # notes and class names are text files too
                    rows = read_list(file, self.purpose, self.walker, guessing)
                    if any(row.path.is_file() for row in rows):
                        lists[file] = rows
            if lists:
                return lists
        return {}

    def _only(self, lists: Mapping[Path, list[Row]]) -> list[Row]:
        if not lists:
            return []
        first, *others = lists
        if different := [file for file in others if lists[file] != lists[first]]:
            raise DataError(f"Both {first} and {different[0]} label these images. Name one.")
        logger.info("Reading %s", first)
        return lists[first]

    def _class_rows(self, root: Path, folders: Sequence[Path]) -> list[Row]:
        if not folders:
            self._explain_no_classes(root)
        if not self._has_a_class(folders):
            self._check_against_lists(root)
        if len(folders) == 1 and self.purpose == "fit":
            self._explain_lists(_list_files(root))
        children = list(self.walker.children(root))
        if loose := [str(path) for path in children if not path.is_dir()]:
            logger.warning("Left out, as in no class folder: %s", name_some(loose))
        for folder in (x for x in children if x.is_dir() and x not in folders):
            is_other = self._is_for_models(folder) or folder.name.lower() in FOLDERS_OF_LISTS
            if self.purpose == "fit" and not (self.walker.is_choosy or is_other):
                raise DataError(
                    f"The class folder {folder} holds no images. Add some, or remove it."
                )
        names = {folder.name for folder in folders}
        for copy in [
            x for x in folders if len(names & {y.name for y in self.walker.folders(x)}) > 1
        ]:
            logger.warning("Left out %s, which holds the class folders once more.", copy)
            folders = [folder for folder in folders if folder != copy]
        part = self._part_of_each_class(root, folders)
        rows: list[Row] = []
        for folder in folders:
            if folder.name != folder.name.encode(errors="replace").decode():
                raise DataError(
                    f"The name of class folder {str(folder)!a} is not UTF-8. Rename it."
                )
            paths = self.walker.images(folder / part) if (folder / part).is_dir() else ()
            rows += (Row(path, folder.name, None) for path in paths)
        return self._listed_for_purpose(root, rows)

    def _listed_for_purpose(self, root: Path, rows: list[Row]) -> list[Row]:
        """Lists beside the classes may divide them into splits."""
        files = [file for file in _list_files(root) if split_of(file.stem)]
        if len({split_of(file.stem) for file in files}) < 2:
            return rows
        listed = {row.path for row in self._only(self._lists(files))}
        if not listed and self.purpose == "calibrate":
            raise DataError(f"The lists in {root} name no validation split. Give a list.")
        return [row for row in rows if row.path in listed] or rows

    def _part_of_each_class(self, root: Path, folders: Sequence[Path]) -> str:
        """The subfolder to read if each class has splits of its own, and otherwise nothing."""
        inner = [{x.name for x in self.walker.folders(folder)} for folder in folders]
        nested = [names for names in inner if names]
        if len(nested) < 2 or 2 * len(nested) <= len(folders):
            return ""
        shared = sorted(set.intersection(*nested))
        if len(shared) < 2 or 2 * len(shared) <= min(map(len, nested)):
            return ""
        splits = {x.split: name for name in shared if (x := split_name(name)) and not x.rest}
        if len(splits) == len(shared):
            wanted = PREFERRED_SPLITS[self.purpose]
            if not (chosen := [splits[split] for split in wanted if split in splits]):
                raise DataError(f"The classes in {root} have no {wanted[0]}/ to {self.purpose} on.")
            logger.info("Reading %s", root / "*" / chosen[0])
            return chosen[0]
        if self._has_a_class(folders):
            return ""
        raise DataError(
            f"The folders in {root} all hold the same subfolders ({name_some(shared)}), so they "
            "are not taken for classes. If the subfolders are the classes, give one such as "
            f"{folders[0]}. If only one of them holds the photos, say which, as in --include "
            f"'{shared[0]}/*'. Otherwise give a list with 'path' and 'label' columns."
        )

    def _check_against_lists(self, root: Path) -> None:
        """Folders such as part_1 and part_2 only store images, which a list beside them labels."""
        for file, rows in self._lists(_list_files(root), guessing=False).items():
            labels: dict[str, Counter[str]] = defaultdict(Counter)
            for row in (row for row in rows if root in row.path.parent.parents):
                labels[row.path.relative_to(root).parts[0]][row.label] += 1
            if labels.keys() & {row.label for row in rows}:
                continue
            # Folders agree with a list that only numbers the same classes.
            usual = dict(count.most_common(1)[0] for count in labels.values())
            if sum(usual.values()) < _AGREEING * sum(x.total() for x in labels.values()):
                raise DataError(
                    f"{file} gives the images other classes than their folders do. "
                    "Give that list as the data, or move it away to use the folders."
                )

    def _is_for_models(self, folder: Path) -> bool:
        is_target = self.out is not None and self.out.resolve().is_relative_to(folder.resolve())
        return is_target or any(folder.rglob(stage_path(folder, 1).name))

    def _explain_no_classes(self, root: Path) -> None:
        children = list(root.iterdir())  # a folder that is missing or forbidden says so here
        if not any(self.walker.images(root)):
            if archives := [x for x in children if x.suffix.lower() in ARCHIVE_SUFFIXES]:
                raise DataError(f"{root} holds an archive, {archives[0].name}. Unpack it first.")
            which = "images that --include matches" if self.walker.is_choosy else "labelled images"
            raise DataError(f"{root} holds no {which}.")
        self._explain_lists(_list_files(root))
        raise NoLabels(
            f"{root} has no class folders. Put each class's images in a folder with its name, "
            "or give a CSV list with 'path' and 'label' columns."
        )

    def _explain_lists(self, files: Sequence[Path]) -> None:
        """Where there are no other labels, a faulty list is the cause to name."""
        for file in (file for file in files if file.suffix.lower() != ".txt"):
            read_list(file, self.purpose, self.walker)


def _list_files(folder: Path) -> list[Path]:
    """Predictions and a competition's sample submission look like lists, but hold no labels."""
    places = [
        folder,
        *(x for x in folder.iterdir() if x.name.lower() in FOLDERS_OF_LISTS and x.is_dir()),
    ]
    paths = (
        path for place in places for path in place.iterdir() if path.suffix.lower() in LIST_SUFFIXES
    )
    files = sorted(path for path in paths if path.is_file() and not path.name.startswith("."))
    files = [file for file in files if not re.search("submission|predict", file.name.lower())]
    texts = [file for file in files if file.suffix.lower() == ".txt"]
    others = texts if len(texts) > _MOST_TEXTS else filter(is_image_file, texts)
    return sorted({*files} - {*others})
