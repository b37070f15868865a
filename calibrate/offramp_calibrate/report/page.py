"""Gather what the report shows, and fill in its template."""

from collections.abc import Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from numpy.typing import NDArray

from offramp.benchmark import benchmark
from offramp.cascade import stages_to_run
from offramp.format.folder import CALIBRATION
from offramp.terminal import percent, printable
from offramp_calibrate.evaluation import Evaluation, as_they_lean, macro_accuracy, score_every_exit
from offramp_calibrate.evidence import route
from offramp_calibrate.floors import with_floors
from offramp_calibrate.record import Record
from offramp_calibrate.report import figures, findings
from offramp_calibrate.report.tradeoff import mean_time, sweep
from offramp_calibrate.samples import Picture, pixels_of

_THUMBNAILS = 24


def render(evaluation: Evaluation) -> str:
    """The page. It takes a second pass over the images, through every stage."""
    model, labels, answers = evaluation.model, evaluation.labels, evaluation.answers
    stages = model.stages

    def pixels(pictures: Sequence[Picture]) -> list[NDArray[np.uint8]]:
        return list(pixels_of(pictures, model.recipe, model.device))

    timing = benchmark(model, pixels(evaluation.pictures[: model.device.batch_size]))
    stage_times = [stage["ms"] for stage in timing["stages"]]
    points, last_answers = [], answers
    raw = score_every_exit(model, evaluation.pictures, kept=len(model.classes))
    exits = as_they_lean(raw, stages)
    if len(stages) > 1:
        *_, (_, _, last_threshold) = stages_to_run(stages)
        last_answers = route(exits[-1:], [last_threshold])[1]
        if (model.folder / CALIBRATION).exists():
            recorded = Record.load(model.folder, stages[0]).evidence
            calibration, _ = with_floors(recorded, stages[0].floors, model.classes)
            points = sweep(stages, calibration, exits, labels, stage_times)

    rows = findings.mistakes(labels, answers, evaluation.probabilities)[:_THUMBNAILS]
    thumbnails = map(figures.thumbnail, pixels([evaluation.pictures[row] for row in rows]))
    return _template().render(
        evaluation=evaluation,
        model=model,
        summary=evaluation.summary(),
        stage_times=stage_times,
        milliseconds=mean_time(stages, stage_times, evaluation.leaves),
        last_answers=last_answers,
        last_exit={
            "accuracy": float(np.mean(last_answers == labels)),
            "macro_accuracy": macro_accuracy(labels, last_answers),
        },
        points=points,
        classes=findings.class_results(labels, answers, last_answers),
        alarm_curves=findings.alarm_curves(model, labels, answers, raw[-1]),
        confusions=findings.confusions(labels, answers),
        mistakes=list(zip(rows, thumbnails, strict=True)),
        figures=figures,
    )


def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": percent, "points": _points}
    return environment.get_template("page.html")


def _as_text(value: object) -> object:
    """Spell out control codes and undecodable bytes in names. A macro's markup is left alone."""
    return printable(value) if type(value) is str else value


def _points(difference: float) -> str:
    return f"{100 * difference:z.1f}".replace("-", "−")
