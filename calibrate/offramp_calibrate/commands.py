"""`offramp calibrate` and `offramp evaluate`."""

import json
from typing import Any

import click

from offramp.datasets import read_dataset
from offramp.extras import needs_extra
from offramp.model import load
from offramp.options import device_options, json_option, model_argument
from offramp.terminal import percent, print_model, print_table
from offramp_calibrate.evaluation import evaluate


@click.command("calibrate")
@model_argument
@click.option("--alpha", type=float, help="The accuracy it may lose.  [default: as it is]")
@click.option("--data", metavar="DATA", help="Newly collected labelled images.")
@click.option("--unlabelled", metavar="FOLDER", help="Newly collected images without labels.")
@device_options()
def calibrate_command(**settings: Any) -> None:
    """Set new thresholds, without the backbone."""
    with needs_extra("export"):
        from offramp_calibrate.recalibration import calibrate

    print_model(calibrate(**settings), with_speed=False)


@click.command("evaluate")
@model_argument
@click.option("--data", required=True, metavar="DATA", help="Class folders, or a CSV list.")
@json_option
@device_options()
def evaluate_command(model: str, data: str, as_json: bool, **device: Any) -> int:
    """Score a model on labelled images."""
    opened = load(model, **device)
    evaluation = evaluate(opened, read_dataset(data, "evaluate"))
    summary = evaluation.summary()
    if as_json:
        print(json.dumps(summary))
    else:
        columns = (
            summary[key] for key in ("exit_shares", "exit_accuracies", "exit_calibration_errors")
        )
        rows = [
            [str(stage.stage), stage.exit, *map(percent, values)]
            for stage, *values in zip(opened.stages, *columns, strict=True)
        ]
        print_table(["", "exit", "share", "accuracy", "calibration error"], rows)
        print(
            "Accuracy {accuracy:.2%}, macro accuracy {macro_accuracy:.2%}, calibration error "
            "{calibration_error:.1%}, on {images} images.".format(**summary)
        )
    return int(evaluation.unreadable > 0)
