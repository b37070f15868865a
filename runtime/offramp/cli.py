"""The `offramp` program. It imports only the command that is run."""

import importlib
import io
import logging
import sys
from typing import NamedTuple

import click

from offramp.errors import OfframpError, UsageError
from offramp.extras import needs_extra
from offramp.help import write_examples
from offramp.terminal import printable


class Entry(NamedTuple):
    module: str  # it defines NAME_command
    extra: str
    summary: str


_EXPORT = "offramp_export.commands"
_CALIBRATE = "offramp_calibrate.commands"
_RUNTIME = "offramp.commands"

GROUPS = {
    "Everyday commands": {
        "export": Entry(_EXPORT, "export", "Make a model from labelled images."),
        "predict": Entry(_RUNTIME, "cpu", "Classify images."),
        "evaluate": Entry(_CALIBRATE, "cpu", "Measure a model's accuracy on labelled images."),
        "bench": Entry(_RUNTIME, "cpu", "Measure a model's speed on this machine."),
        "inspect": Entry(_RUNTIME, "cpu", "Show a model's classes, exits and thresholds."),
    },
    "Deploying and maintaining a model": {
        "serve": Entry("offramp.server.commands", "serve", "Serve a model over HTTP."),
        "pack": Entry("offramp_export.packing", "export", "Write a model as one ONNX file."),
        "audit": Entry(_CALIBRATE, "cpu", "Check for drift, on images without labels."),
        "calibrate": Entry(_CALIBRATE, "export", "Set new thresholds, without exporting again."),
    },
    "Preparing an export": {
        "exits": Entry(_EXPORT, "export", "List the layers where a backbone can have an exit."),
        "kit": Entry(_EXPORT, "export", "Write the files that `profile` times on another device."),
        "profile": Entry(_RUNTIME, "cpu", "Time a kit on this device, for `export --profile`."),
    },
}
COMMANDS = {name: entry for group in GROUPS.values() for name, entry in group.items()}
EXAMPLES = ("offramp export --data photos --out model", "offramp predict model photo.jpg")


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        with needs_extra(COMMANDS[name].extra):
            module = importlib.import_module(COMMANDS[name].module)
        command: click.Command = getattr(module, f"{name}_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_examples(formatter, EXAMPLES)
        for title, group in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name, entry.summary) for name, entry in group.items()])


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="offramp")
def offramp() -> None:
    """Make fast image classifiers that stop early on easy images.

    `offramp COMMAND --help` gives a command's options and examples.
    """


def main(arguments: list[str] | None = None) -> None:
    for package in ("offramp", "offramp_calibrate", "offramp_export"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Messages()], False
        logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(offramp.main(arguments, "offramp", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(f"{error.format_message()} See --help.", error.exit_code)
    except click.Abort:  # Ctrl-C
        sys.exit(130)
    except (OfframpError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)


def _fail(message: str, status: int) -> None:
    print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)
