"""`offramp calibrate` and `offramp evaluate`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from offramp.data.datasets import read_dataset
from offramp.extras import needs_extra
from offramp.model import load
from offramp.options import device_options, include_option, json_option, model_argument
from offramp.terminal import percent, print_model, print_table
from offramp_calibrate.evaluation import Evaluation, evaluate


@click.command("calibrate")
@model_argument
@click.option("--alpha", type=float, help="The accuracy it may lose.  [default: as it is]")
@click.option("--data", metavar="DATA", help="Newly collected labelled images.")
@click.option("--unlabelled", metavar="FOLDER", help="Newly collected images without labels.")
@include_option
@device_options()
def calibrate_command(**settings: Any) -> None:
    """Set new thresholds, without the backbone."""
    with needs_extra("export"):
        from offramp_calibrate.recalibration import calibrate

    print_model(calibrate(**settings), with_speed=False)


@click.command("evaluate")
@model_argument
@click.option("--data", required=True, metavar="DATA", help="Class folders, or a CSV list.")
@include_option
@json_option
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Also write a page of charts, classes and mistakes.",
)
@device_options()
def evaluate_command(
    model: str,
    data: str,
    include: tuple[str, ...],
    as_json: bool,
    report: Path | None,
    **device: Any,
) -> int:
    """Score a model on labelled images."""
    if report is not None:
        with needs_extra("export"):
            from offramp_calibrate.report import check_report_path, write_report

        check_report_path(report)
    opened = load(model, **device)
    evaluation = evaluate(opened, read_dataset(data, "evaluate", include, opened.classes))
    if as_json:
        print(json.dumps(evaluation.summary()))
    else:
        _print_evaluation(evaluation)
    if report is not None:
        sys.stdout.flush()  # the results stand, whatever becomes of the report
        write_report(evaluation, report)
    return int(evaluation.unreadable > 0)


def _print_evaluation(evaluation: Evaluation) -> None:
    summary = evaluation.summary()
    columns = (
        summary[key] for key in ("exit_shares", "exit_accuracies", "exit_calibration_errors")
    )
    rows = [
        [str(stage.stage), stage.exit, *map(percent, values)]
        for stage, *values in zip(evaluation.model.stages, *columns, strict=True)
    ]
    print_table(["", "exit", "share", "accuracy", "calibration error"], rows)
    print(
        f"Accuracy {summary['accuracy']:.2%}, macro accuracy {summary['macro_accuracy']:.2%}, "
        f"calibration error {percent(summary['calibration_error'])}, on {summary['images']} images."
    )
    if evaluation.model.stages[0].rejects:
        print("Rejected, and counted as wrong: {rejected:.2%}.".format(**summary))
    if evaluation.strangers:
        print(
            "Of {strangers} of other classes, rejected: {strangers_rejected:.2%}.".format(**summary)
        )
