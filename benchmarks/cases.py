"""A backbone on a data set, split as in the paper: so many images a class, the rest for test."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.backbones import INCEPTION, backbone_specs, keras_spec, preprocess_of
from benchmarks.results import Results
from benchmarks.solar_cells import solar_cells
from benchmarks.splits import shares_of, some_classes, split, splits, write_list
from offramp.data.datasets import Dataset, read_dataset
from offramp.format.metadata import Recipe
from offramp_export.backbones.preprocessing import USUAL_FRAMING
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.plan.job import Job


class Case(NamedTuple):
    data: str  # the option that gives its folder
    each: int | float  # training images a class, or their share of it
    backbone: str  # as `backbone_specs` takes it
    exits: str | None = None
    size: int | None = None  # in place of the backbone's own
    classes: int | None = None  # drawn at random, in place of all
    fine_tune: bool = False
    tested: int | None = None  # test images a class, in place of all the others


class Workshop:
    """The folders that the benchmarks read and write."""

    def __init__(self, work: Path, data: Mapping[str, str | None]) -> None:
        self.work, self.data, self.results = work, data, Results(work)

    def split(self, case: Case, seed: int) -> tuple[Dataset, Dataset]:
        dataset = some_classes(self._dataset(case.data), case.classes)
        side = case.size or (299 if case.backbone == INCEPTION else 224)
        recipe = Recipe(side, side, (0,), (1,), **USUAL_FRAMING._asdict())  # only for reading
        each = case.each if isinstance(case.each, int) else shares_of(dataset, case.each)
        train, test = splits(dataset, each, seed + 1, recipe)[-1]
        return train, split(test, case.tested, seed)[0] if case.tested else test

    @contextmanager
    def open(self, case: Case, seed: int, name: str, **more: Any) -> Iterator[tuple[Job, Dataset]]:
        """The export's job, and the test images. Both lists are left beside `work/name-seed`."""
        train, test = self.split(case, seed)
        write_list(test, self.work / f"{name}-{seed}.test.csv")
        listed = write_list(train, self.work / f"{name}-{seed}.train.csv")
        spec = (keras_spec if case.fine_tune else backbone_specs)(case.backbone, self.work)
        more |= {"exits": case.exits, "input_size": case.size, "fine_tune": case.fine_tune}
        options = Options(preprocess=preprocess_of(case.backbone), device="cpu", **more)
        with open_job(spec, listed, options) as job:
            yield job, test

    def _dataset(self, name: str) -> Dataset:
        if name == "cells":
            return solar_cells()
        if (folder := self.data[name]) is None:
            raise click.UsageError(f"This needs --{name}.")
        return read_dataset(folder, "fit")


def workshop_options[Command: Callable[..., Any]](command: Command) -> Command:
    folder = click.Path(exists=True, file_okay=False)
    for option in (
        click.option("--work", type=Path, default=Path("build/benchmarks"), help="For all output."),
        click.option("--terriers", type=folder, help="Stanford Dogs' terriers, or 61+ a class."),
        click.option("--caltech", type=folder, help="Caltech-101, or any folders of 31+ images."),
    ):
        command = option(command)
    return command


split_option = click.option("--split", "seeds", multiple=True, type=int, default=(0, 1, 2))
