"""Find images and their labels in folders and lists, without decoding them."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from offramp.data.layouts import Layout
from offramp.data.lists import read_list
from offramp.data.splits import Purpose
from offramp.data.walking import Walker, one_spelling, report_skipped
from offramp.errors import DataError


@dataclass(frozen=True)
class Dataset:
    """Parallel lists. Images of one group (a patient, a part) belong on one side of any split."""

    paths: list[Path]
    labels: list[str]
    groups: list[str | None]

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.labels))


def read_dataset(
    data: str | os.PathLike[str], purpose: Purpose, include: Sequence[str] = (),
    classes: Collection[str] = (), out: Path | None = None,
) -> Dataset:  # fmt: skip
    """Read a list, or whatever suits `purpose` in a folder. The rest is as in `Layout`."""
    if data == "":  # an unset shell variable, which Path would take for the current folder
        raise DataError("The path of the data is empty. Give a folder or a CSV list.")
    source = Path(data)
    try:
        walker = Walker(source if source.is_dir() else source.parent, include)
        if source.is_dir():
            rows = Layout(purpose, walker, classes, out).rows(source)
            report_skipped(walker.skipped)
        else:
            rows = read_list(source, purpose, walker)
        for row in rows:
            os.fsencode(row.path)
    except OSError as error:
        raise DataError(
            f"Cannot read {error.filename or source}: {error.strerror}. "
            "Give a folder of class folders, or a CSV list with 'path' and 'label' columns."
        ) from error
    except UnicodeEncodeError as error:
        raise DataError(f"This locale cannot spell {error.object!a}. Set PYTHONUTF8=1.") from None
    if not rows:
        raise DataError(f"{source} holds no labelled images{' that match' * bool(include)}.")
    return Dataset(
        paths=[row.path for row in rows],
        labels=[one_spelling(row.label) for row in rows],
        groups=[row.group and one_spelling(row.group) for row in rows],
    )
