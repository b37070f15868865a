"""`offramp export`, `offramp exits` and `offramp kit`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from offramp.options import Command, device_options, include_option, min_recall_option
from offramp.terminal import print_menu, print_model, print_table, printable
from offramp_calibrate.commands import print_evaluation
from offramp_calibrate.evaluation import evaluate_data
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import LAST
from offramp_export.cache import open_cache
from offramp_export.loading import open_backbones, specs_of
from offramp_export.options import CHOICES, Options, SizeSpec
from offramp_export.pipeline import export
from offramp_export.plan.holdout import list_for
from offramp_export.write.kit import write_kit

_backbone = click.option(
    "--backbone",
    "backbones",
    multiple=True,
    metavar="SPEC",
    help="An .onnx, .keras or .h5 file, a SavedModel, timm:NAME, transformers:REPO, "
    "keras:APPLICATION or hf://OWNER/PRESET. Repeat it to mix several.  "
    "[default: a set of small and strong ones]",
)


def _each(flag: str, **settings: Any) -> Callable[[Command], Command]:
    """An option that is given once for all backbone files, or once for each."""
    return click.option(flag, multiple=True, callback=lambda _, __, x: list(x), **settings)


_input_size = _each("--input-size", metavar="N|HxW", help="The native size, if it is not fixed.")


def _choice(name: str, help: str) -> Callable[[Command], Command]:
    flag, default = f"--{name.replace('_', '-')}", getattr(Options, name)
    return click.option(flag, type=click.Choice(CHOICES[name]), default=default, help=help)


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


@click.command("export")
@_backbone
@click.option("--data", metavar="DATA", help="A folder of class folders, or a CSV list.")
@click.option("--out", required=True, metavar="MODEL", help="The folder to write.")
@click.option("--alpha", default=Options.alpha, help="The accuracy it may lose; 0.01 is a point.")
@click.option("--max-ms", type=float, metavar="T", help="The most that the slowest image may take.")
@min_recall_option
@click.option("--holdout", type=float, metavar="SHARE", help="Set images aside, and test on them.")
@click.option("--exits", metavar="A@112,B,last", help="Use these exits instead of searching.")
@click.option("--unlabelled", metavar="FOLDER", help="More images, to set thresholds on.")
@include_option
@_choice("method", "A preset for the head, the rule, the precision and the features.")
@_choice("rule", "How thresholds are set.  [default: the method's]")
@click.option("--threshold", type=float, help="One for every exit, with fixed, branchynet or cdl.")
@_choice("head", "The classifier at each exit.  [default: the method's]")
@_choice("precision", "auto keeps INT8 or FP16 only where it is faster and fits alpha.")
@_choice("pooling", "Of the features.  [default: chosen from the images]")
@_choice("scaling", "Of the features, with --method paper.  [default: standard-l2]")
@click.option("--reject", is_flag=True, help="Give no label to an image that passes no threshold.")
@click.option(
    "--reject-share",
    type=float,
    help="Reject images of none of the classes, and at most this share of the others.",
)
@click.option("--fine-tune", is_flag=True, help="First train a Keras backbone on half the images.")
@click.option("--frozen-epochs", default=Options.frozen_epochs, help="In which only heads learn.")
@click.option("--epochs", default=Options.epochs, help="In which the whole network learns.")
@click.option("--learning-rate", default=Options.learning_rate, help="Of SGD, in those epochs.")
@click.option("--min-size", default=Options.min_size, help="The smallest input side to try.")
@click.option("--seed", default=Options.seed, help="For folds and samples.")
@click.option("--keep-head", is_flag=True, help="Keep the last backbone's own classifier.")
@click.option("--classes", metavar="FILE", help="Its class names, one a line.")
@_each(
    "--preprocess",
    type=click.Choice(CHOICES["preprocess"]),
    help="How a file's input is normalised: once for all files, or once for each. "
    "A named backbone brings its own.",
)
@_each("--mean", type=_numbers, metavar="A,B,C", help="Or your own, for pixels in 0..255.")
@_each("--std", type=_numbers, metavar="A,B,C", help="Goes with --mean.")
@_each(
    "--channel-order",
    type=click.Choice(CHOICES["channel_order"]),
    help="The order that the backbone takes.  [default: the preprocessing's]",
)
@_choice("fit", "How a picture takes the input's shape.  [default: squash, or a kept classifier's]")
@click.option("--crop-fraction", type=float, help="0.875 resizes to 256 px and crops 224.")
@_choice("interpolation", "Of that resizing.  [default: bicubic, or a kept classifier's]")
@click.option(
    "--white",
    type=float,
    metavar="N",
    help="The white of images with more than 8 bits, such as 4095.  [default: from the images]",
)
@_input_size
@device_options(planning=True)
@click.option(
    "--profile", metavar="FILE", help="Plan for the machine that `offramp profile` timed."
)
def export_command(backbones: Sequence[str], data: str | None, out: str, **settings: Any) -> None:
    """Make an early-exit model from backbones and images."""
    stages = export(backbones, data, out, **settings)
    print_model(stages)
    if stages[0].origin.menu:
        print_menu(stages[0].origin.menu)
    if settings["holdout"]:
        listed = list_for(Path(out))
        print(f"\nOn the images that were set aside, which {printable(str(listed))} lists:")
        print_evaluation(evaluate_data(out, listed, device=stages[0].origin.device))


@click.command("exits")
@_backbone
@_input_size
def exits_command(backbones: Sequence[str], input_size: list[SizeSpec]) -> None:
    """List where a backbone can be cut, and the share of its work before each cut."""
    rows = [
        [
            backbone.prefix + cut.name,
            f"{cut.work:.1%}",
            " × ".join(map(str, cut.shape)),
            backbone.prefix + LAST if cut is backbone.cuts[-1] else "",
        ]
        for backbone in _opened(backbones, input_size)
        for cut in backbone.cuts
    ]
    print_table(["exit", "work before", "shape", "also called"], rows)


@click.command("kit")
@_backbone
@click.option("--out", required=True, type=Path, metavar="KIT", help="The folder to write.")
@_input_size
def kit_command(backbones: Sequence[str], out: Path, input_size: list[SizeSpec]) -> None:
    """Write backbones' parts, for `offramp profile` to time on another machine."""
    write_kit(_opened(backbones, input_size), out)


def _opened(specs: Sequence[str], input_size: list[SizeSpec]) -> list[Backbone]:
    options = Options(input_size=input_size)
    with open_cache() as cache:
        return open_backbones(specs_of(specs, options), options, cache)
