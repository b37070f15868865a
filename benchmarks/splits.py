"""Seeded splits of a data set: so many training images a class, and the rest for test."""

import csv
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from offramp.data.datasets import Dataset
from offramp.devices.choosing import choose_device
from offramp.format.metadata import Recipe
from offramp_calibrate.samples import read_pictures
from offramp_export.lanes.networks import range_sample


def split(
    dataset: Dataset, each: int | Mapping[str, int], seed: int, always: Collection[Path] = ()
) -> tuple[Dataset, Dataset]:
    """`each` is the number of training images in every class, or in each by name.

    The images in `always` are among them, and a group's images stay together.
    """
    generator = np.random.default_rng(seed)
    labels = np.array(dataset.labels)
    units = [group or path for path, group in zip(dataset.paths, dataset.groups, strict=True)]
    first = {unit for unit, path in zip(units, dataset.paths, strict=True) if path in always}
    trains = np.zeros(len(labels), bool)
    for name in dataset.classes:
        rows = generator.permutation(np.flatnonzero(labels == name)).tolist()
        turns = {units[row]: turn for turn, row in enumerate(rows)}
        rows.sort(key=lambda row: (units[row] not in first, turns[units[row]]))
        trains[rows[: each if isinstance(each, int) else each[name]]] = True
    return subset(dataset, np.flatnonzero(trains)), subset(dataset, np.flatnonzero(~trains))


def shares_of(dataset: Dataset, share: float) -> dict[str, int]:
    return {name: round(share * count) for name, count in Counter(dataset.labels).items()}


def splits(
    dataset: Dataset, each: int | Mapping[str, int], count: int, recipe: Recipe
) -> list[tuple[Dataset, Dataset]]:
    """Random splits that all train on the 32 images to which the first one fits INT8.

    So they share one quantised network and its cached features, and no test image shapes it.
    """
    first = read_pictures(split(dataset, each, 0)[0], [], recipe, choose_device("cpu"))
    always = {picture.path for picture in range_sample(first)}
    return [split(dataset, each, seed, always) for seed in range(count)]


def subset(dataset: Dataset, rows: Iterable[int]) -> Dataset:
    rows = list(rows)
    return Dataset(
        [dataset.paths[row] for row in rows],
        [dataset.labels[row] for row in rows],
        [dataset.groups[row] for row in rows],
    )


def write_list(dataset: Dataset, path: Path, with_groups: bool = False) -> Path:
    """Groups are left out unless asked for: a user with bursts of photos would not name them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "group"])
        paths = (image.absolute() for image in dataset.paths)
        groups = (group if with_groups else None for group in dataset.groups)
        writer.writerows(zip(paths, dataset.labels, groups, strict=True))
    return path


def some_classes(
    dataset: Dataset, count: int | None, seed: int = 0, always: Collection[str | None] = ()
) -> Dataset:
    order = np.random.default_rng(seed).permutation(dataset.classes).tolist()
    return of_classes(dataset, sorted(order, key=lambda name: name not in always)[:count])


def of_classes(dataset: Dataset, chosen: Collection[str]) -> Dataset:
    return subset(dataset, (row for row, label in enumerate(dataset.labels) if label in chosen))


def shuffled(dataset: Dataset) -> Dataset:
    return subset(dataset, np.random.default_rng(0).permutation(len(dataset.paths)))
