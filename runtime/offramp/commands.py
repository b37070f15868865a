"""`offramp predict`, `offramp inspect`, `offramp bench` and `offramp profile`."""

import csv
import io
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from offramp.benchmark import benchmark
from offramp.data.datasets import read_dataset
from offramp.data.walking import find_images
from offramp.devices.choosing import choose_device
from offramp.devices.profiles import profile_kit, read_profile, write_profile
from offramp.errors import DataError, ImageError, UsageError
from offramp.format.folder import read_folder
from offramp.help import EVERYDAY, command, heading
from offramp.images.decoding import decode_all
from offramp.model import Model, load
from offramp.options import device_options, include_option, json_option, model_argument
from offramp.predictions import Prediction
from offramp.progress import track
from offramp.terminal import percent, print_model, print_table, printable

log = logging.getLogger(__name__)

_BENCH_IMAGES = 1000
_PER_STAGE = (
    "exit",
    "precision",
    "pooling",
    "from_image",
    "blends",
    "threshold",
    "share",
    "accuracy",
    "milliseconds",
)
_PER_MODEL = ("format_version", "export_id", "classes", "alpha", "rule", "rejects", "reject_share")
_ESTIMATES = (
    "estimated_accuracy", "estimated_recalls", "estimated_loss", "loss_bound", "estimated_rejected",
    "floors", "advice",
)  # fmt: skip

Printer = Callable[[Path, Prediction], object]


@command(
    "predict",
    "offramp predict model photo.jpg",
    "offramp predict model photos --top-k 3 --csv",
)
@model_argument
@click.argument("inputs", nargs=-1, required=True, metavar="FILE_OR_FOLDER...")
@heading(EVERYDAY)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option(
    "--top-k", type=click.IntRange(min=1), metavar="K", help="List the K likeliest labels."
)
@include_option
@device_options()
def predict_command(
    model: str,
    inputs: tuple[str, ...],
    as_json: bool,
    as_csv: bool,
    top_k: int | None,
    include: tuple[str, ...],
    **device: Any,
) -> int:
    """Classify images with the model in the folder MODEL.

    Each image gets one line: its path, its label, the probability that the label is right, and the
    exit that answered. Folders are searched for images, at any depth.
    """
    if as_json and as_csv:
        raise UsageError("Choose one of --json and --csv.")
    chosen = choose_device(device["device"], device["threads"], device["batch_size"], Path(model))
    paths = list(find_images(inputs, include))
    if not paths:
        raise DataError(f"There are no images in {', '.join(inputs)}.")
    opened = Model(Path(model), chosen, len(paths))
    top_k = min(top_k or 0, len(opened.classes))
    show = _print_json if as_json else _csv_printer(top_k) if as_csv else _print_text
    predictions = opened.predict_many(paths, top_k)
    if not sys.stdout.isatty():  # on a terminal, the lines themselves show progress
        predictions = track(predictions, "Predicting", len(paths))
    failed = False
    for path, prediction in zip(paths, predictions, strict=True):
        show(path, prediction)
        failed |= prediction.error is not None
    sys.stdout.flush()  # here, where a closed pipe ends the program quietly
    return int(failed)


def _print_json(path: Path, prediction: Prediction) -> None:
    print(json.dumps({"path": str(path), **prediction.as_dict()}))


def _print_text(path: Path, prediction: Prediction) -> None:
    if prediction.error is not None:
        cells = [f"error: {prediction.error}"]
    elif prediction.reason is not None:
        cells = [f"rejected: {prediction.reason}"]
    else:
        ranked = prediction.top_k or [(prediction.label, prediction.probability)]
        cells = [cell for label, value in ranked for cell in (str(label), f"{value:.3f}")]
        cells.append(f"exit {prediction.exit}")
    print(*map(printable, [str(path), *cells]), sep="\t")


def _csv_printer(top_k: int) -> Printer:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # as lists are, whatever the console's is
    writer = csv.writer(sys.stdout, lineterminator="\n")
    others = [f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "probability")]
    writer.writerow(["path", "label", "probability", "exit", "error", "reason", *others])

    def write(path: Path, p: Prediction) -> None:
        rest = [cell for pair in p.top_k[1:] for cell in pair] or [""] * len(others)
        cells = [str(path), p.label, p.probability, p.exit, p.error, p.reason, *rest]
        writer.writerow(map(_as_text, cells))

    return write


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe precedes it."""
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


@command("inspect", "offramp inspect model")
@model_argument
@heading(EVERYDAY)
@json_option
def inspect_command(model: str, as_json: bool) -> None:
    """Show the classes, exits and thresholds of the model in the folder MODEL.

    It also checks the model's files for damage. It does not run the model.
    """
    stages = read_folder(Path(model)).stages
    first, recipe = stages[0], stages[0].preprocessing
    if as_json:
        summary = {
            name: getattr(first, name)
            for name in (*_PER_MODEL, *_ESTIMATES, "preprocessing", "origin")
        }
        summary["stages"] = [
            {name: getattr(stage, name) for name in _PER_STAGE} for stage in stages
        ]
        print(json.dumps(msgspec.to_builtins(summary)))
        return
    print(printable(f"Backbone: {first.origin.backbone}, with {first.origin.head} heads"))
    white = "" if isinstance(recipe.white, str) else f"; above 8 bits, white is {recipe.white:g}"
    print(f"Input: {recipe.height} × {recipe.width}, {recipe.framing}{white}")
    print(printable(f"Classes ({len(first.classes)}): {', '.join(first.classes)}"))
    print_model(stages)
    if first.advice:
        print(printable(first.advice))


@command(
    "bench",
    "offramp bench model --data new-photos",
    "offramp bench model --data new-photos --threads 1 --batch-size 8",
)
@model_argument
@heading(EVERYDAY)
@click.option(
    "--data",
    required=True,
    metavar="DATA",
    help="A folder of images, labelled or not, or a CSV list.",
)
@json_option
@device_options(planning=True)
def bench_command(
    model: str, data: str, as_json: bool, batch_size: int | None, **device: Any
) -> None:
    """Measure the speed of the model in the folder MODEL, and of each of its stages.

    Use images that the model was not trained on. Training images leave early too often, which makes
    it look faster than it is. Decoding is not timed.
    """
    opened = load(model, batch_size=batch_size or 1, **device)
    paths = (
        list(find_images([data])) if Path(data).is_dir() else read_dataset(data, "evaluate").paths
    )
    spread = paths[:: 1 + len(paths) // _BENCH_IMAGES]
    decoded = decode_all(spread, opened.recipe, opened.device.threads, ahead=16)
    images = [image for image in decoded if not isinstance(image, ImageError)]
    if not images:
        raise DataError(f"There are no readable images in {data}.")
    if len(images) < len(spread):
        log.warning("Skipped %d unreadable images.", len(spread) - len(images))
    result = benchmark(opened, images)
    if as_json:
        print(json.dumps(result))
        return
    rows = [
        [each["exit"], percent(each["share"]), f"{each['ms']:.2f}"] for each in result["stages"]
    ]
    print_table(["stage", "share leaving", "ms an image"], rows)
    print(
        "{mean_ms:.2f} ms an image, {images_per_second:.0f} a second, over {images} images "
        "({device}, {threads} threads).\nA batch of {batch_size}: median {median_batch_ms:.2f} ms, "
        "99th percentile {p99_batch_ms:.2f} ms.".format(**result)
    )


@command("profile", "offramp profile kit --out pi.json")
@click.argument("kit", type=Path)
@heading(EVERYDAY)
@click.option("--out", required=True, type=Path, metavar="FILE.json", help="The file to write.")
@device_options("How the model will run on this device", planning=True)
def profile_command(
    kit: Path, out: Path, device: str, threads: int | None, batch_size: int | None
) -> None:
    """Time the folder KIT, which `offramp kit` wrote, on this device.

    Give the result to `offramp export --profile` on another machine. The model is then planned for
    this device.
    """
    if out.exists() and out.stat().st_size:
        try:
            is_profile = read_profile(out).machine is not None
        except DataError:
            is_profile = False
        if not is_profile:
            raise UsageError(f"{out} is not a profile, so it is left alone. Choose another --out.")
    out.parent.mkdir(parents=True, exist_ok=True)
    profile = profile_kit(kit, choose_device(device, threads, batch_size or 1))
    write_profile(out, profile)
    rows = [
        [
            lane.backbone,
            str(min(lane.size)),
            lane.precision,
            f"{lane.milliseconds / profile.batch_size:.2f}",
        ]
        for lane in profile.lanes
    ]
    print_table(["backbone", "px", "precision", "ms an image, whole"], rows)
