"""The results so far, as a page of tables and two plots."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from benchmarks.paper import experiments
from benchmarks.paper.experiments import ADAPTIVE, SIZES, Row, Table
from benchmarks.results import Results

_INTRODUCTION = """\
# The paper's results, measured again

`make paper` wrote this page; [the paper's method](../paper.md#reproducing-its-results) says how.
Accuracy is macro accuracy in percent, the mean over the splits. Time is at batch 1 on the CPU, and
the speed-up is against the whole FP32 network in the same run. The paper's times are from a GPU.
Under the paper's method a time rests on a few seconds of running, and can be off by a quarter on a
shared machine. Rows with fewer splits than others are only roughly comparable with them.
"""


class Summary(NamedTuple):
    splits: int
    accuracy: float  # in percent
    milliseconds: float
    speed_up: float


def summarise(results: Results, row: Row) -> Summary:
    """What was not run is NaN."""
    found = [each[row.cell] if row.cell else each for each in results.of_every_split(row.run.name)]
    times = [each["ms"] for each in found if "ms" in each]
    return Summary(
        len(found),
        _mean(100 * each["macro"] for each in found),
        _mean(each["Offramp"] for each in times),
        _mean(each["ORT FP32"] / each["Offramp"] for each in times),
    )


def write_report(results: Results, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    _plot(results, "accuracy", "macro accuracy, %").savefig(folder / "figure-3.png", dpi=110)
    _plot(results, "milliseconds", "ms an image").savefig(folder / "figure-4.png", dpi=110)
    lines = [
        _INTRODUCTION,
        *_section(results, experiments.TABLE_1),
        *_variants(results),
        *_figures(results),
    ]
    for table in (*experiments.FINE_TUNED, *experiments.TABLE_4):
        lines += _section(results, table)
    page = folder / "README.md"
    page.write_text("\n".join(lines), encoding="utf-8")
    return page


def _section(results: Results, table: Table) -> Iterator[str]:
    def cells(row: Row) -> list[str]:
        ours, (accuracy, time) = summarise(results, row), row.published or (np.nan, np.nan)
        numbers = [ours.accuracy, accuracy, ours.milliseconds, ours.speed_up, time]
        return [row.label, str(ours.splits or "not run"), *map(_number, numbers)]

    yield f"## {table.title}\n\n{table.note}\n"
    header = ["", "splits", "accuracy", "the paper's", "ms", "speed-up", "the paper's ms"]
    yield from _markdown(header, map(cells, table.rows))


def _variants(results: Results) -> Iterator[str]:
    yield "## Table I's linear SVM at each input size and feature scaling\n"
    yield "The rows at 224 px, the author's size, have up to 15 test images a class.\n"
    cells = ["exit 1", "exit 2", "exit 3", "fixed", ADAPTIVE, "flat"]
    rows = [["the paper", "3", *map(_number, experiments.VARIANTS_PUBLISHED), ""]]
    for run in experiments.VARIANTS:
        found = [summarise(results, Row("", run, cell)) for cell in cells]
        label = f"{run.case.size or 299} px, {run.scaling}"
        rows.append(
            [label, str(found[0].splits or "not run"), *(_number(x.accuracy) for x in found)]
        )
    header = ["", "splits", "block17_17_ac", "block8_5_ac", "last", "fixed", "Eq. 4", "flat"]
    yield from _markdown(header, rows)


def _figures(results: Results) -> Iterator[str]:
    yield "## Figs. 3 and 4: InceptionResNetV2 with 2 to 30 images a class\n"
    yield "![Accuracy against images a class](figure-3.png)\n"
    yield "![Time against images a class](figure-4.png)\n"
    yield "Crosses are the paper's accuracies at 30. Each cell is accuracy, ms and (splits).\n"
    rows = [
        [line[0].label]
        + [
            f"{x.accuracy:.1f}, {_number(x.milliseconds, 0)} ({x.splits})"
            if x.splits
            else "not run"
            for x in (summarise(results, row) for row in line)
        ]
        for line in _lines()
    ]
    yield from _markdown(["", *map(str, SIZES)], rows)


def _lines() -> Iterator[Sequence[Row]]:
    return zip(*map(experiments.curves, SIZES), strict=True)


def _plot(results: Results, measure: str, label: str) -> Figure:
    figure = Figure((8.5, 4), layout="constrained")
    axes = figure.subplots()
    for line in _lines():
        values = np.array([getattr(summarise(results, row), measure) for row in line])
        is_cascade, known = line[0].cell == ADAPTIVE, ~np.isnan(values)
        (drawn,) = axes.plot(
            np.array(SIZES)[known],
            values[known],
            ".-",
            label=line[0].label,
            linewidth=2.5 if is_cascade else 1,
        )
        if measure == "accuracy" and line[-1].published:
            axes.plot(SIZES[-1] + 0.7, line[-1].published[0], "x", color=drawn.get_color())
    axes.set(xlabel="training images a class", ylabel=label, xticks=SIZES)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _number(value: float, digits: int = 2) -> str:
    return "" if np.isnan(value) else f"{value:.{digits}f}"


def _mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values) or np.nan))
