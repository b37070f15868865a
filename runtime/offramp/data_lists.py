"""Read a CSV list of labelled images, as a spreadsheet saves it."""

import csv
import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from offramp.errors import DataError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50


class Row(NamedTuple):
    path: Path
    label: str
    group: str | None


def read_list(file: Path) -> Iterator[Row]:
    """Yield the rows under the header, in order. Every cell stays text."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        for line, cells in _records(text):
            path, label = cells.get("path"), cells.get("label")
            if not path or not label:
                missing = "label" if path else "path"
                raise DataError(f"line {line} has no {missing}; fill it in or delete the row")
            yield Row(_locate(path, file.parent), label, cells.get("group") or None)
    except UnicodeDecodeError:
        raise DataError(
            f"{file} is not UTF-8 text. Give a folder of class folders, "
            "or save the list as 'CSV UTF-8'."
        ) from None
    except (DataError, csv.Error) as error:
        raise DataError(f"{file}: {error}") from None


def _records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and cells. The delimiter is the one that gives a header."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        candidates = ([cell.lower() for cell in row] for row in islice(rows, _HEADER_SEARCH_ROWS))
        if header := next((row for row in candidates if {"path", "label"} <= set(row)), None):
            break
    else:
        raise DataError("no header row names the columns 'path' and 'label'; add one")
    for row in rows:
        if any(row):
            yield reader.line_num, dict(zip(header, row, strict=False))


def _locate(cell: str, folder: Path) -> Path:
    return folder / os.path.expanduser(cell.replace("\\", "/"))
