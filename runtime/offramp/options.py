"""Command-line options that several commands share."""

from collections.abc import Callable

import click

from offramp.devices.choosing import DEFAULT_BATCH_SIZE, DEVICES
from offramp.help import Function, heading

model_argument = click.argument("model", type=click.Path())
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
min_recall_option = click.option(
    "--min-recall",
    multiple=True,
    metavar="CLASS=R",
    help="Catch at least the share R of a class, as in defective=0.9. With crack,dent=0.9, "
    "either label counts. May be repeated.",
)
include_option = click.option(
    "--include",
    multiple=True,
    metavar="GLOB",
    help="Read only the images that match, as in '*.jpg'. A leading ! skips them instead, as in "
    "'!*_mask.*'. May be repeated.",
)


def device_options(
    title: str = "Hardware", planning: bool = False
) -> Callable[[Function], Function]:
    """With `planning`, they describe how the model will be run."""
    usual = ", ".join(f"{size} on {kind}" for kind, size in DEFAULT_BATCH_SIZE.items())
    decorators: list[Callable[[Function], Function]] = [
        heading(title),
        click.option(
            "--device",
            type=click.Choice(DEVICES),
            default="auto",
            help="Where the model runs. auto takes a GPU if one works.",
        ),
        click.option(
            "--threads",
            type=click.IntRange(min=1),
            metavar="N",
            help="The number of CPU threads.  [default: the usable cores]",
        ),
        click.option(
            "--batch-size",
            type=click.IntRange(min=1),
            metavar="N",
            help=f"The number of images run at once.  [default: {1 if planning else usual}]",
        ),
    ]

    def add(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return add
