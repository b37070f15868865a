"""`offramp calibrate`, `offramp evaluate` and `offramp audit`."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from offramp.extras import needs_extra
from offramp.help import EVERYDAY, command, heading
from offramp.model import load_for_one_job
from offramp.options import (
    device_options,
    include_option,
    json_option,
    min_recall_option,
    model_argument,
)
from offramp.terminal import percent, print_model, print_table, printable
from offramp_calibrate.auditing import audit_images
from offramp_calibrate.evaluation import Evaluation, evaluate_data

_LISTED_CLASSES, _LARGEST_MATRIX = 12, 8


@command(
    "calibrate",
    "offramp calibrate model --alpha 0.02",
    "offramp calibrate model --data new-photos",
)
@model_argument
@heading(EVERYDAY)
@click.option(
    "--alpha",
    type=float,
    metavar="A",
    help="The accuracy that the model may lose; 0.01 is one percentage point.  "
    "[default: unchanged]",
)
@min_recall_option
@heading("New images")
@click.option(
    "--data",
    metavar="DATA",
    help="Labelled images: a folder with a subfolder for each class, or a CSV list.",
)
@click.option("--unlabelled", metavar="FOLDER", help="Images without labels.")
@include_option
@device_options("Hardware for running the new images")
def calibrate_command(**settings: Any) -> None:
    """Set new thresholds for the model in the folder MODEL, in place.

    Use it to trade accuracy for speed, or to adapt to new images. It keeps the model's exits and
    weights, and needs neither the backbone nor the training images.
    """
    with needs_extra("export"):
        from offramp_calibrate.recalibration import calibrate

    print_model(calibrate(**settings), with_speed=False)


@command(
    "evaluate",
    "offramp evaluate model --data test-photos",
    "offramp evaluate model --data test-photos --report report.html",
)
@model_argument
@heading(EVERYDAY)
@click.option(
    "--data",
    required=True,
    metavar="DATA",
    help="Labelled images: a folder with a subfolder for each class, or a CSV list.",
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Also write a web page with charts and the worst mistakes.",
)
@json_option
@include_option
@device_options()
def evaluate_command(
    model: str,
    data: str,
    include: tuple[str, ...],
    as_json: bool,
    report: Path | None,
    **device: Any,
) -> int:
    """Measure the accuracy of the model in the folder MODEL: overall, by exit and by class.

    Use images that the model was not trained on.
    """
    if report is not None:
        with needs_extra("export"):
            from offramp_calibrate.report import check_report_path, write_report

        check_report_path(report)
    evaluation = evaluate_data(model, data, include, **device)
    if as_json:
        print(json.dumps(evaluation.summary()))
    else:
        print_evaluation(evaluation)
    if report is not None:
        sys.stdout.flush()  # the results stand, whatever becomes of the report
        write_report(evaluation, report)
    return int(evaluation.unreadable > 0)


def print_evaluation(evaluation: Evaluation) -> None:
    summary = evaluation.summary()
    columns = (
        summary[key] for key in ("exit_shares", "exit_accuracies", "exit_calibration_errors")
    )
    rows = [
        [str(stage.stage), stage.exit, *map(percent, values)]
        for stage, *values in zip(evaluation.model.stages, *columns, strict=True)
    ]
    print_table(["", "exit", "share", "accuracy", "calibration error"], rows)
    _print_classes(summary)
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


def _print_classes(summary: dict[str, Any]) -> None:
    """The weakest first and, if they are few, what each was taken for."""
    names, columns = list(summary["classes"]), ("recall", "recall_low", "recall_high", "precision")
    taken_for = names if len(names) <= _LARGEST_MATRIX else []
    present = [(x, y) for x, y in summary["classes"].items() if y["images"]]
    rows = [
        [name, str(each["images"]), *(percent(each[key]) for key in columns)]
        + [str(count) for count in summary["confusion"][names.index(name)][: len(taken_for)]]
        for name, each in sorted(present, key=lambda item: item[1]["recall"])[:_LISTED_CLASSES]
    ]
    header = ["class", "images", "recall", "from", "to", "precision"]
    print()
    print_table([*header, *(f"as {name}" for name in taken_for)], rows)
    if len(present) > _LISTED_CLASSES:
        print(f"These are the weakest of {len(present)} classes. --json has them all.")
    print()
    for floor in summary["floors"]:
        print(
            printable(f"Recall of {', '.join(floor['classes'])}: {percent(floor['recall'])} ")
            + f"(floor {floor['floor']:g}), with {percent(floor['false_alarms'])} false alarms."
        )


@command("audit", "offramp audit model new-photos")
@model_argument
@click.argument("inputs", nargs=-1, required=True, metavar="FILE_OR_FOLDER...")
@heading(EVERYDAY)
@json_option
@include_option
@device_options()
def audit_command(
    model: str, inputs: tuple[str, ...], include: tuple[str, ...], as_json: bool, **device: Any
) -> int:
    """Check whether images have drifted from those that the model in MODEL was calibrated on.

    The images need no labels. The exit status is 1 if they raise an alarm.
    """
    opened = load_for_one_job(model, **device)
    result = audit_images(opened, inputs, include)
    if as_json:
        print(json.dumps(result))
    else:
        _print_audit(result, opened.classes)
    return int(result["alarm"])


def _print_audit(result: dict[str, Any], classes: Sequence[str]) -> None:
    rows = []
    for name, shift in result["shifts"].items():
        now, usual, what = shift["now"], shift["usual"], f"median {name}"
        if isinstance(now, list):  # a mix, of which the part that moved most is shown
            part = max(range(len(now)), key=lambda index: abs(now[index] - usual[index]))
            what = (
                f"labelled {classes[part]}" if name == "label_mix" else f"left at exit {part + 1}"
            )
            cells = [percent(usual[part]), percent(now[part])]
        else:
            cells = [f"{usual:.3g}", f"{now:.3g}"]
        rows.append([what, *cells, f"{shift['distance']:.2f}", "SHIFTED" * shift["alarm"]])
    print_table(["", "usual", "now", "distance", ""], rows)
    verdicts = {True: "within alpha", False: "more than alpha allows", None: "too few to tell"}
    print(
        "Early answers differ from the last exit's on {changed:.2%} of {images} images, against "
        "{changed_at_export:.2%} at export: ".format(**result)
        + f"{verdicts[result['within_alpha']]}."
    )
    if result["alarm"]:
        print(
            "Alarm: the promise may not hold for these images. Check the camera, label some of "
            "them for `offramp evaluate`, and then calibrate or export on them."
        )
