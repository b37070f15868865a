"""Read a list of labelled images: which of its columns hold the file, the label and the rest."""

import csv
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from offramp.data.locating import locate
from offramp.data.splits import PREFERRED_SPLITS, Purpose, split_of
from offramp.data.tables import Table, read_table
from offramp.data.walking import Walker
from offramp.errors import DataError, name_some

logger = logging.getLogger(__name__)

_IMAGE = "(?:file|image|img|picture|photo)"
# Column names, less their spaces and signs. For each role, the first that a column matches wins.
_NAMES = {
    "path": ["path", f"{_IMAGE}*paths?", f"{_IMAGE}+(name)?s?|fname", f"{_IMAGE}+id", "id(code)?"],
    "label": ["label", "(class|label|category)name", "labels|class(es)?|category|target",
              "(class|label|category)(id|idx|index)|breed|species|diagnosis|dx"],
    "group": ["group"],
    "split": ["split|set|subset|dataset|partition"],
}  # fmt: skip
_OF_BOXES = {"xmin", "bbox", "objects"}
_MARKS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

LabelOf = Callable[[int, list[str]], str | None]
"""From a row's line number and cells to its label, or to None if it is marked as having none."""


class Row(NamedTuple):
    path: Path
    label: str
    group: str | None


class NoLabels(DataError):
    """A folder or list has images but no labels, as a competition's test set does."""


def read_list(file: Path, purpose: Purpose, walker: Walker, guessing: bool = True) -> list[Row]:
    """Its rows in order. Of a list with a column of splits, those of the one for `purpose`.

    With `guessing`, a lone other column holds the labels whatever its name.
    """
    try:
        table = read_table(file, [_names_both, _names_a_path])
        if (path := _column(table.header, "path")) is None:
            raise DataError("nothing in it is named 'path' or 'file_name'")
        if classes := _class_columns(table, path, is_sure=file.name == "_classes.csv"):
            label_of, group, split, rows = _mark_reader(table, classes), None, None, table.rows
        else:
            label_of, group = _label_reader(table, guessing), _column(table.header, "group")
            split, rows = _of_split(table, purpose)
        records = []
        for line, cells in rows:
            name = _checked(cells[path], line, "path")
            member = None if group is None else cells[group]
            if label := label_of(line, cells):
                records.append((name, label, _checked(member, line, "group") if member else None))
        paths = locate([name for name, *_ in records], file, split, walker)
    except (DataError, csv.Error) as error:
        kind = NoLabels if isinstance(error, NoLabels) else DataError
        raise kind(f"{file}: {error}.") from None
    if unmarked := len(rows) - len(records):
        logger.warning("Left out %d rows of %s that mark no class.", unmarked, file)
    found = (Row(path, *record[1:]) for path, record in zip(paths, records, strict=True))
    return [row for row in found if walker.includes(row.path)]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _matching(header: Sequence[str], role: str) -> list[int]:
    by_name = (
        [index for index, name in enumerate(header) if re.fullmatch(pattern, _plain(name))]
        for pattern in _NAMES[role]
    )
    return next(filter(None, by_name), [])


def _names_both(header: Sequence[str]) -> bool:
    return bool(_matching(header, "path") and _matching(header, "label"))


def _names_a_path(header: Sequence[str]) -> bool:
    return bool(_matching(header, "path"))


def _column(header: Sequence[str], role: str) -> int | None:
    found = _matching(header, role)
    if found[1:]:
        first, second = (header[index].lower() for index in found[:2])
        if first == second:
            raise DataError(f"two columns are named {first!r}; rename one")
        raise DataError(f"either {first!r} or {second!r} may be the {role}; name one {role!r}")
    return found[0] if found else None


def _checked(cell: str, line: int, role: str) -> str:
    if {"\n", "\0"} & set(cell):
        raise DataError(f"line {line} has a line break or a NUL in its {role}; check its quotes")
    if not cell:
        raise DataError(f"line {line} has no {role}; fill it in or delete the row")
    return cell


def _of_split(table: Table, purpose: Purpose) -> tuple[str | None, list[tuple[int, list[str]]]]:
    for column in _matching(table.header, "split"):
        splits = {name: split_of(name) for name in {cells[column] for _, cells in table.rows}}
        if len(present := set(splits.values()) - {None}) > 1:
            if odd := sorted(name for name, split in splits.items() if not split):
                logger.warning("Left out the rows whose split is %s.", name_some(odd))
            wanted = PREFERRED_SPLITS[purpose]
            if not (chosen := next((split for split in wanted if split in present), None)):
                raise DataError(f"its column {table.header[column]!r} has no {wanted[0]} rows")
            logger.info("Reading the %s rows of the list.", chosen)
            return chosen, [row for row in table.rows if splits[row[1][column]] == chosen]
    return None, table.rows


def _class_columns(table: Table, path: int, is_sure: bool) -> list[int]:
    """The other columns if each row marks just one. A class may be named `label` or `set` too."""
    others = [index for index, name in enumerate(table.header) if index != path and name]
    marks = ([_MARKS.get(cells[x].lower(), 2) for x in others] for _, cells in table.rows)
    is_one_hot = is_sure or (table.rows and all(sum(row) == 1 for row in marks))
    return others if is_one_hot and others[1:] else []


def _mark_reader(table: Table, columns: Sequence[int]) -> LabelOf:
    return lambda line, cells: _marked({table.header[x]: cells[x] for x in columns}, line)


def _label_reader(table: Table, guessing: bool) -> LabelOf:
    header = table.header
    if "label" not in map(_plain, header) and _OF_BOXES & set(map(_plain, header)):
        raise DataError("it lists boxes for detection; Offramp needs one label for each image")
    taken = {index for role in ("path", "group", "split") for index in _matching(header, role)}
    others = [
        index
        for index, name in enumerate(header)
        if index not in taken and name and not name.startswith("Unnamed:")  # pandas' row numbers
    ]
    label = _column(header, "label")
    if label is None and len(others) == 1 and guessing:
        (label,) = others
    if label is not None:
        if table.rows[1:] and not any(cells[label] for _, cells in table.rows):
            raise NoLabels(f"its column {header[label]!r} is empty")
        return lambda line, cells: _one_label(_checked(cells[label], line, "label"), line)
    marking = [x for x in others if _holds_marks([cells[x].lower() for _, cells in table.rows])]
    if marking[1:] and len(others) - len(marking) < len(marking):
        return _mark_reader(table, marking)
    raise NoLabels(f"none of its columns ({', '.join(header)}) is named 'label'; rename one")


def _holds_marks(cells: Sequence[str]) -> bool:
    return 2 * sum(cell in _MARKS for cell in cells) >= len(cells) and (any(cells) or not cells)


def _one_label(cell: str, line: int) -> str:
    if re.fullmatch(r"\[.*,.*\]", cell):
        raise DataError(f"line {line} has several labels, {cell}; Offramp needs one for each image")
    return cell


def _marked(marks: dict[str, str], line: int) -> str | None:
    """The class of a row with a column for each. Roboflow adds one for images that have none."""
    if odd := [name for name, mark in marks.items() if mark.lower() not in _MARKS]:
        raise DataError(f"line {line} has {marks[odd[0]]!r} under {odd[0]!r}, where 0 or 1 belongs")
    names = [name for name, mark in marks.items() if _MARKS[mark.lower()] and name != "Unlabeled"]
    if names[1:]:
        raise DataError(
            f"line {line} marks both {names[0]!r} and {names[1]!r}; "
            "Offramp needs one label for each image"
        )
    return names[0] if names else None
