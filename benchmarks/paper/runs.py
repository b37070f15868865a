"""The paper's method with one head: each exit alone, and the cascade under some rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case
from benchmarks.peers import Classify, Pixels, race
from benchmarks.results import Result
from offramp.cascade import Cascade
from offramp.devices.executors import open_executor
from offramp.format.metadata import known_image
from offramp_calibrate.classifiers import LS_SVM
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import Integers, route
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import Picture, class_numbers
from offramp_export.graph.walking import serialised
from offramp_export.lanes.exits import Lane, from_image, whole
from offramp_export.lanes.naming import parse_exits
from offramp_export.options import Options
from offramp_export.plan.costs import blank_stages
from offramp_export.plan.fitting import FittedPlan
from offramp_export.plan.job import Job
from offramp_export.plan.paper import choose_as_paper
from offramp_export.write.stages import plan_graphs

_CASCADE_IMAGES, _SINGLE_IMAGES, _ROUNDS = 40, 6, 3
_TURN_MILLISECONDS = 800  # at least, or a quick network's time is mostly noise


class Run(NamedTuple):
    case: Case
    head: str = "linear-svm"
    rules: tuple[str, ...] = ()  # they share a confidence measure
    scaling: str = "standard-l2"
    only: str | None = None  # one of the case's exits
    timed: bool = True

    @property
    def name(self) -> str:
        parts = [*self.case, self.head, *self.rules[:1], self.scaling, self.only]
        return "-".join(str(part).replace(",", "+") for part in parts if part)


class Cell(NamedTuple):
    """Some of a run's exits, as a cascade."""

    exits: Sequence[int]
    thresholds: Sequence[float]
    leaves: Integers
    answers: Integers


def measure(run: Run, job: Job, test: Sequence[Picture], timed: bool) -> Result:
    """Accuracy is from the features that every export checks its stages against."""
    rule = next(iter(run.rules), None)
    request = Options(method="paper", head=run.head, rule=rule, scaling=run.scaling).request
    named = parse_exits(job.backbones, run.only or [x.name for x in job.named], request.poolings[0])
    job = replace(job, request=request, named=named)
    # With no rule there are no thresholds, so the half-fits may as well be quick ones.
    choice = choose_as_paper(job if rule else replace(job, request=replace(request, head=LS_SVM)))
    plan = FittedPlan.of(job, choice)
    outcomes = plan.outcomes(test)

    cells = {
        f"exit {index + 1}": Cell([index], [], *route([each], []))
        for index, each in enumerate(outcomes)
    }
    for rule in run.rules:
        thresholds = rule_named(rule).thresholds(choice.evidence, request.alpha)
        cells[rule] = Cell(range(len(named)), thresholds, *route(outcomes, thresholds))
    labels = class_numbers([picture.label for picture in test], job.task.classes)
    result: Result = {}
    for name, cell in cells.items():
        shares = np.bincount(cell.leaves, minlength=len(cell.exits)) / len(test)
        result[name] = {"macro": macro_accuracy(labels, cell.answers), "shares": shares.tolist()}
    if timed:
        for name, times in _times(plan, cells, test):
            result[name]["ms"] = times
    return result


def _times(
    plan: FittedPlan, cells: Mapping[str, Cell], test: Sequence[Picture]
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each cell in turn with the whole network."""
    job, (backbone,) = plan.job, plan.job.backbones
    last = whole(Lane.native(backbone), "global-average")
    uncut = _chain(job, blank_stages(job.networks, [last], len(job.task.classes)), [True], [])
    trial = race({"whole": (uncut, [known_image(backbone.size)])}, rounds=1)[0]["whole"]
    fewest = max(_SINGLE_IMAGES, round(_TURN_MILLISECONDS / trial))
    for name, cell in cells.items():
        part = replace(plan, stages=[plan.stages[index] for index in cell.exits])
        chain = _chain(job, plan_graphs(part), from_image(part.exits), cell.thresholds)
        images = list(
            _sample(job, test, cell, max(fewest, _CASCADE_IMAGES * bool(cell.thresholds)))
        )
        entrants = {"Offramp": (chain, images), "ORT FP32": (uncut, images[:fewest])}
        yield name, race(entrants, _ROUNDS)[0]


def _chain(
    job: Job, graphs: Sequence[Any], restarts: Sequence[bool], thresholds: Sequence[float]
) -> Classify:
    """The runtime's own loop over the real stages, short of a folder on disk."""
    executor = open_executor([serialised(graph) for graph in graphs], job.device)
    stage = partial(SimpleNamespace, blends=False, rejects=False, leans=())
    stages: list[Any] = [
        stage(from_image=restart, threshold=threshold)
        for restart, threshold in zip(restarts, [*thresholds, None], strict=True)
    ]
    cascade = Cascade(executor, stages, 1)
    return lambda image: list(cascade.run([{0: image}]))


def _sample(job: Job, test: Sequence[Picture], cell: Cell, count: int) -> Iterator[Pixels]:
    """Test images that leave at each exit in the same shares as all of them do."""
    rows = np.argsort(cell.leaves)[((np.arange(count) + 0.5) * len(test) / count).astype(int)]
    return (job.networks.pixels[test[row]] for row in rows)
