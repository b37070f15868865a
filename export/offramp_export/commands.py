"""`offramp export`, `offramp exits` and `offramp kit`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from offramp.help import EVERYDAY, Function, command, heading
from offramp.options import device_options, include_option, min_recall_option
from offramp.terminal import print_menu, print_model, print_table, printable
from offramp_calibrate.commands import print_evaluation
from offramp_calibrate.evaluation import evaluate_data
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import LAST
from offramp_export.cache import open_cache
from offramp_export.loading import open_backbones, specs_of
from offramp_export.options import CHOICES, DEFAULT_REJECT_SHARE, Options, SizeSpec
from offramp_export.pipeline import export
from offramp_export.plan.holdout import list_for
from offramp_export.write.kit import write_kit

_LONGEST_CHOICES = 32  # characters; a longer list goes in the help's text, where it can wrap

_backbone = click.option(
    "--backbone",
    "backbones",
    multiple=True,
    metavar="SPEC",
    help="A pretrained network: timm:NAME, transformers:REPO, keras:APPLICATION, "
    "hf://OWNER/PRESET, an .onnx, .keras or .h5 file, or a SavedModel. Repeat it to use several.  "
    "[default: a set of small and large networks]",
)


def _each(flag: str, **settings: Any) -> Callable[[Function], Function]:
    """An option that is given once for all backbone files, or once for each."""
    return click.option(flag, multiple=True, callback=lambda _, __, x: list(x), **settings)


_input_size = _each(
    "--input-size",
    metavar="N|HxW",
    help="The backbone's input size in pixels, if the network does not fix it.",
)


def _option(name: str, metavar: str, help: str, **settings: Any) -> Callable[[Function], Function]:
    """The option for a field of `Options`, with that field's default."""
    flag, default = f"--{name.replace('_', '-')}", getattr(Options, name)
    return click.option(flag, default=default, metavar=metavar, help=help, **settings)


def _choice(name: str, help: str, usual: str = "") -> Callable[[Function], Function]:
    """`usual` describes a default that depends on other options."""
    metavar = f"[{'|'.join(CHOICES[name])}]"
    if len(metavar) > _LONGEST_CHOICES:
        metavar, help = "NAME", f"{help} One of {', '.join(CHOICES[name])}."
    help += f"  [default: {usual}]" if usual else ""
    return _option(name, metavar, help, type=click.Choice(CHOICES[name]))


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


@command(
    "export",
    "offramp export --data photos --out model",
    "offramp export --data photos --out model --alpha 0.02 --holdout 0.2",
    "offramp export --data photos --out model --backbone timm:resnet18",
)
@heading(EVERYDAY)
@click.option(
    "--data",
    metavar="DATA",
    help="Labelled images: a folder with a subfolder for each class, or a CSV list.",
)
@click.option("--out", required=True, metavar="MODEL", help="The model folder to write.")
@_option(
    "alpha",
    "A",
    "The accuracy that the model may lose against the most accurate single network; 0.01 is one "
    "percentage point. A larger alpha allows a faster model.",
)
@_backbone
@_option(
    "holdout",
    "SHARE",
    "Set this share of the images aside, such as 0.2, and test the model on them.",
    type=float,
)
@min_recall_option
@_option("max_ms", "T", "The most milliseconds that the slowest image may take.", type=float)
@heading("Images")
@_option("unlabelled", "FOLDER", "More images, without labels. They help to set the thresholds.")
@include_option
@_choice(
    "fit",
    "How an image is brought to the input's shape.",
    "squash; with --keep-head, the classifier's own",
)
@_option(
    "crop_fraction",
    "F",
    "Resize, then crop the centre: 0.875 resizes to 256 px and crops 224.",
    type=float,
)
@_choice("interpolation", "The resizing filter.", "fast; with --keep-head, the classifier's own")
@_option(
    "white",
    "N",
    "The value of white in images of more than 8 bits, such as 4095.  "
    "[default: found from the images]",
    type=float,
)
@device_options("Where the model will run", planning=True)
@_option("profile", "FILE", "Plan for another device, which `offramp profile` has timed.")
@heading("Backbone files (give each option once for all files, or once for each)")
@_each(
    "--preprocess",
    type=click.Choice(CHOICES["preprocess"]),
    metavar="NAME",
    help=f"How the input is normalised. One of {', '.join(CHOICES['preprocess'])}. "
    "A file needs this, or --mean and --std.",
)
@_each("--mean", type=_numbers, metavar="A,B,C", help="The mean to subtract from pixels of 0..255.")
@_each("--std", type=_numbers, metavar="A,B,C", help="The standard deviation to divide them by.")
@_each(
    "--channel-order",
    type=click.Choice(CHOICES["channel_order"]),
    help="The order of colours that the backbone takes.  [default: that of --preprocess, or rgb]",
)
@_input_size
@heading("Speeding up your own classifier")
@click.option(
    "--keep-head",
    is_flag=True,
    help="Keep the last backbone's own classifier as the last exit. With this, --unlabelled can "
    "take the place of --data.",
)
@_option("classes", "FILE", "That classifier's class names, one on each line.")
@heading("Rejecting unknown images")
@click.option("--reject", is_flag=True, help="Give no label to an image that fits no class.")
@_option(
    "reject_share",
    "S",
    "The share of images of known classes that may be rejected too. It implies --reject.  "
    f"[default: {DEFAULT_REJECT_SHARE}, with --reject]",
    type=float,
)
@heading("Steering the search")
@_option("min_size", "N", "The smallest input side to try, in pixels.")
@_choice(
    "precision",
    "The number format of the stages.",
    "auto, which uses INT8 or FP16 where that is faster and stays within alpha",
)
@_choice("pooling", "How an exit pools its feature map.", "chosen from the images")
@_option("exits", "A@112,B,last", "Use these exits, and do not search. See `offramp exits`.")
@_option("seed", "N", "The random seed for splits and samples.")
@heading("Fine-tuning")
@click.option("--fine-tune", is_flag=True, help="First train a Keras backbone on half the images.")
@_option("frozen_epochs", "N", "The first epochs, in which only the heads learn.")
@_option("epochs", "N", "The later epochs, in which the whole network learns.")
@_option("learning_rate", "R", "The learning rate of SGD in the later epochs.")
@heading("Research: the paper's method and its variations")
@_choice("method", "A preset for the head, the rule, the precision and the pooling.")
@_choice("head", "The classifier at each exit.", "set by --method")
@_choice("rule", "How the thresholds are set.", "set by --method")
@_option(
    "threshold",
    "T",
    "One threshold for all exits, with --rule fixed, branchynet or cdl.",
    type=float,
)
@_choice("scaling", "How features are scaled, with --method paper.", "standard-l2")
def export_command(backbones: Sequence[str], data: str | None, out: str, **settings: Any) -> None:
    """Make a fast image classifier from labelled images.

    Export cuts pretrained networks (backbones) into stages, and trains a small classifier (an exit)
    after each. An image stops at the first exit that is confident. Most exports need only --data
    and --out.
    """
    stages = export(backbones, data, out, **settings)
    print_model(stages)
    if stages[0].origin.menu:
        print_menu(stages[0].origin.menu)
    if settings["holdout"]:
        listed = list_for(Path(out))
        print(f"\nOn the images that were set aside, which {printable(str(listed))} lists:")
        print_evaluation(evaluate_data(out, listed, device=stages[0].origin.device))


@command("exits", "offramp exits --backbone timm:resnet18")
@heading(EVERYDAY)
@_backbone
@_input_size
def exits_command(backbones: Sequence[str], input_size: list[SizeSpec]) -> None:
    """List the layers where a backbone can have an exit.

    Each row gives a name for `offramp export --exits`, and the share of the backbone's work that is
    done by then.
    """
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


@command("kit", "offramp kit --backbone timm:resnet18 --out kit")
@heading(EVERYDAY)
@_backbone
@click.option("--out", required=True, type=Path, metavar="KIT", help="The folder to write.")
@_input_size
def kit_command(backbones: Sequence[str], out: Path, input_size: list[SizeSpec]) -> None:
    """Write a folder of untrained stages, to be timed on the device where a model will run.

    Name the backbones that the export will use. Then copy the folder to the device, and run
    `offramp profile` on it there.
    """
    write_kit(_opened(backbones, input_size), out)


def _opened(specs: Sequence[str], input_size: list[SizeSpec]) -> list[Backbone]:
    options = Options(input_size=input_size)
    with open_cache() as cache:
        return open_backbones(specs_of(specs, options), options, cache)
