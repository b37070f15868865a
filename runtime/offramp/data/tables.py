"""Read the cells of a CSV file, a plain list or JSON Lines. Every cell stays text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from offramp.errors import DataError
from offramp.images.reading import SUFFIXES

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")

_DELIMITERS = ",;\t|"
_HEADER_LINES = 100  # how far down a header may lie
_OTHER_TABLES = (".xls", ".xlsx", ".ods", ".parquet", ".arrow", ".json", ".mat")
_EXTENSION = "|".join(map(re.escape, SUFFIXES))
_FILE_AND_LABEL = re.compile(rf'"?(.+?(?:{_EXTENSION}))"?[ {_DELIMITERS}]+"?(.*?)"?', re.IGNORECASE)
_IN_A_FOLDER = re.compile(rf"[^\s:{_DELIMITERS}]+/[^\s/{_DELIMITERS}]+")

HeaderTest = Callable[[Sequence[str]], bool]


class Table(NamedTuple):
    header: list[str]
    rows: list[tuple[int, list[str]]]  # each with its line number, and as long as the header


def read_table(file: Path, header_tests: Sequence[HeaderTest]) -> Table:
    """The header is the first line that passes the first test, or else the next, and so on."""
    suffix = file.suffix.lower()
    if suffix in ARCHIVE_SUFFIXES:
        raise DataError("this is an archive; unpack it, and give the folder")
    if suffix in _OTHER_TABLES:
        raise DataError(f"{suffix} files are not read; save the list as 'CSV UTF-8'")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            lines = list(stream)
    except UnicodeDecodeError:
        raise DataError(
            "this is not UTF-8 text; save the list as 'CSV UTF-8', or give a folder of class "
            "folders"
        ) from None
    if suffix in (".jsonl", ".ndjson"):
        return _json_lines(lines)
    for is_header in header_tests:
        for number, line in enumerate(lines[:_HEADER_LINES], start=1):
            for delimiter in _DELIMITERS:
                header = _cells(next(_reader([line], delimiter)))
                if is_header(header):
                    return Table(header, list(_rows(lines, number, header, delimiter)))
    return _without_header(lines)


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _cells(row: Iterable[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip() for cell in row]


def _rows(
    lines: list[str], start: int, header: list[str], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    reader, line, width = _reader(lines[start:], delimiter), start + 1, len(header)
    repeated = [name.lower() for name in header]  # joined lists repeat their header
    for cells in map(_cells, reader):
        if any(cells[width:]):
            raise DataError(
                f"line {line} has more cells than the header; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        if any(cells) and [cell.lower() for cell in cells] != repeated:
            yield line, (cells + [""] * width)[:width]
        line = start + reader.line_num + 1


def _without_header(lines: list[str]) -> Table:
    """A file and one label on each line, as in ImageNet's lists, or just class/file."""
    filled = [(n, text) for n, line in enumerate(lines, 1) if (text := line.strip(" \n,;\t|"))]
    if filled and all(_IN_A_FOLDER.fullmatch(line) for _, line in filled):
        return Table(["path", "label"], [(n, [line, line.split("/")[-2]]) for n, line in filled])
    matches = [(number, _FILE_AND_LABEL.fullmatch(line)) for number, line in filled]
    rows = [(number, [match[1], match[2]]) for number, match in matches if match]
    # Further numbers may be a box, or further labels.
    has_more = any(re.search(rf"[{_DELIMITERS}]|\d +\d", label) for _, (_, label) in rows)
    if not rows or len(rows) < len(filled) or has_more:
        raise DataError("no row names the columns 'path' and 'label'; put such a header at the top")
    return Table(["path", "label"], rows)


def _json_lines(lines: list[str]) -> Table:
    records = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[number] = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise DataError(f"line {number} is not a JSON object ({error})") from None
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    return Table(header, [(n, [_text(x.get(key)) for key in header]) for n, x in records.items()])


def _text(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else msgspec.json.encode(value).decode()
