"""`offramp export`, `offramp exits` and `offramp kit`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from offramp.options import Command, device_options
from offramp.terminal import print_model, print_table
from offramp_export.backbones.cuts import LAST
from offramp_export.backbones.sources import load_backbone
from offramp_export.options import CHOICES, Options, parse_size
from offramp_export.pipeline import export
from offramp_export.write.kit import write_kit

_backbone = click.option(
    "--backbone",
    required=True,
    metavar="SPEC",
    help="An .onnx, .keras or .h5 file, a SavedModel, keras:APPLICATION or hf://OWNER/PRESET.",
)
_input_size = click.option(
    "--input-size", metavar="N|HxW", help="The native size, if the backbone does not fix one."
)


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
@click.option("--exits", metavar="A@112,B,last", help="Use these exits instead of searching.")
@click.option("--unlabelled", metavar="FOLDER", help="More images, to set thresholds on.")
@_choice("method", "A preset for the head, the rule, the precision and the features.")
@_choice("rule", "How thresholds are set.  [default: the method's]")
@click.option("--threshold", type=float, help="One for every exit, with fixed, branchynet or cdl.")
@_choice("head", "The classifier at each exit.  [default: the method's]")
@_choice("precision", "auto keeps INT8 or FP16 only where it is faster and fits alpha.")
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
@click.option("--keep-head", is_flag=True, help="Reproduce the backbone's own classifier.")
@click.option("--classes", metavar="FILE", help="Its class names, one a line.")
@_choice("preprocess", "How a file's input is normalised. A named backbone brings its own.")
@click.option("--mean", type=_numbers, metavar="A,B,C", help="Or your own, for pixels in 0..255.")
@click.option("--std", type=_numbers, metavar="A,B,C", help="Goes with --mean.")
@_choice("channel_order", "The order that the backbone takes.  [default: the preprocessing's]")
@_choice("fit", "How a picture takes the input's shape.")
@_input_size
@device_options(planning=True)
@click.option(
    "--profile", metavar="FILE", help="Plan for the machine that `offramp profile` timed."
)
def export_command(backbone: str, data: str | None, out: str, **settings: Any) -> None:
    """Make an early-exit model from a backbone and images."""
    print_model(export(backbone, data, out, **settings))


@click.command("exits")
@_backbone
@_input_size
def exits_command(backbone: str, input_size: str | None) -> None:
    """List where a backbone can be cut, and the share of its work before each cut."""
    cuts = load_backbone(backbone, parse_size(input_size)).cuts
    rows = [
        [
            cut.name,
            f"{cut.work:.1%}",
            " × ".join(map(str, cut.shape)),
            LAST if cut is cuts[-1] else "",
        ]
        for cut in cuts
    ]
    print_table(["exit", "work before", "shape", "also called"], rows)


@click.command("kit")
@_backbone
@click.option("--out", required=True, type=Path, metavar="KIT", help="The folder to write.")
@_input_size
def kit_command(backbone: str, out: Path, input_size: str | None) -> None:
    """Write a backbone's parts, for `offramp profile` to time on another machine."""
    write_kit(load_backbone(backbone, parse_size(input_size)), out)
