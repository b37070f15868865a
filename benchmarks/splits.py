"""Seeded splits of a data set: so many training images a class, and the rest for test."""

import csv
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from offramp.datasets import Dataset


def split(dataset: Dataset, each: int | Mapping[str, int], seed: int) -> tuple[Dataset, Dataset]:
    """`each` is the number of training images in every class, or in each by name."""
    generator = np.random.default_rng(seed)
    labels = np.array(dataset.labels)
    trains = np.zeros(len(labels), bool)
    for name in dataset.classes:
        count = each if isinstance(each, int) else each[name]
        trains[generator.permutation(np.flatnonzero(labels == name))[:count]] = True
    return subset(dataset, np.flatnonzero(trains)), subset(dataset, np.flatnonzero(~trains))


def subset(dataset: Dataset, rows: np.ndarray) -> Dataset:
    return Dataset(
        [dataset.paths[row] for row in rows],
        [dataset.labels[row] for row in rows],
        [dataset.groups[row] for row in rows],
    )


def write_list(dataset: Dataset, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label"])
        paths = (image.absolute() for image in dataset.paths)
        writer.writerows(zip(paths, dataset.labels, strict=True))
    return path
