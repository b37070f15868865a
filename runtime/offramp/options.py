"""Command-line options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from offramp.devices.choosing import DEFAULT_BATCH_SIZE, DEVICES

Command = TypeVar("Command", bound=Callable[..., Any])

model_argument = click.argument("model", type=click.Path())
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
min_recall_option = click.option(
    "--min-recall",
    multiple=True,
    metavar="CLASS[,CLASS]=R",
    help="Give at least this share of those classes' images one of those labels.",
)
include_option = click.option(
    "--include",
    multiple=True,
    metavar="GLOB",
    help="Read only the images that match, as in '*.jpg', or that do not, as in '!*_mask.*'.",
)


def device_options(planning: bool = False) -> Callable[[Command], Command]:
    """With `planning`, they describe how the model will be run."""
    usual = ", ".join(f"{size} on {kind}" for kind, size in DEFAULT_BATCH_SIZE.items())
    purpose = " to plan for" if planning else ""
    options = [
        click.option("--device", type=click.Choice(DEVICES), default="auto"),
        click.option(
            "--threads",
            type=click.IntRange(min=1),
            help=f"CPU threads{purpose}.  [default: the usable cores]",
        ),
        click.option(
            "--batch-size",
            type=click.IntRange(min=1),
            help=f"Images at a time{purpose}.  [default: {1 if planning else usual}]",
        ),
    ]

    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add
