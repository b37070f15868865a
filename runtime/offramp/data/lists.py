"""Read a CSV list of labelled images, as a spreadsheet saves it."""

import csv
import ntpath
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple, TextIO

from offramp.errors import DataError

_DELIMITERS = ",;\t|"
_COLUMNS = ("path", "label", "group")


class Row(NamedTuple):
    path: Path
    label: str
    group: str | None


def read_list(file: Path) -> list[Row]:
    """Return the rows under the header, in order. Every cell stays text."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            records = list(_records(stream))
    except UnicodeDecodeError:
        raise DataError(
            f"{file} is not UTF-8 text. Save the list as 'CSV UTF-8', "
            "or give a folder of class folders."
        ) from None
    except (DataError, csv.Error) as error:
        raise DataError(f"{file}: {error}.") from None
    paths = _locate([record["path"] for record in records], file.parent)
    return [
        Row(path, record["label"], record.get("group") or None)
        for path, record in zip(paths, records, strict=True)
    ]


def _records(stream: TextIO) -> Iterator[dict[str, str]]:
    header_line, header, delimiter = _find_header(stream)
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
    line = header_line + 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells) and _column_names(cells) != header:  # joined lists repeat their header
            record = dict(zip(header, cells, strict=False))
            if any(cells[len(header) :]):
                raise DataError(
                    f"line {line} has more cells than the header; "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            for name in _COLUMNS:
                if {"\n", "\0"} & set(record.get(name, "")):
                    raise DataError(
                        f"line {line} has a line break or a NUL in its {name}; check its quotes"
                    )
                if not record.get(name) and name != "group":
                    raise DataError(f"line {line} has no {name}; fill it in or delete the row")
            yield record
        line = header_line + reader.line_num + 1


def _find_header(stream: TextIO) -> tuple[int, list[str], str]:
    """Read past any title to the header; return its line number, its names and its delimiter."""
    for line, text in enumerate(stream, start=1):
        for delimiter in _DELIMITERS:
            reader = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            header = _column_names(next(reader))
            if "path" in header and "label" in header:
                if twice := next((name for name in _COLUMNS if header.count(name) > 1), None):
                    raise DataError(f"two columns are named {twice!r}; rename one")
                return line, header, delimiter
    raise DataError("no row names the columns 'path' and 'label'; put such a header at the top")


def _column_names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip().lower() for cell in cells]


def _locate(cells: list[str], folder: Path) -> list[Path]:
    """Resolve paths against the list's folder. One that leads nowhere stays as it was written."""
    paths = [folder / cell.replace("\\", "/") for cell in cells]
    if os.name != "nt":
        paths = _moved_from_windows(cells, folder) or paths
    return [_spelled_as_on_disk(path) for path in paths]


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
