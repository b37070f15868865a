"""The `offramp` program. It imports only the command that is run."""

import importlib
import io
import logging
import sys
from typing import NamedTuple

import click

from offramp.errors import OfframpError, UsageError
from offramp.extras import needs_extra
from offramp.terminal import printable


class Entry(NamedTuple):
    module: str  # it defines NAME_command
    extra: str
    summary: str


COMMANDS = {
    "export": Entry("offramp_export.commands", "export", "Make an early-exit model."),
    "exits": Entry("offramp_export.commands", "export", "List where a backbone can be cut."),
    "kit": Entry("offramp_export.commands", "export", "Write a backbone's parts, to be profiled."),
    "profile": Entry("offramp.commands", "cpu", "Time a kit here, for an export elsewhere."),
    "calibrate": Entry("offramp_calibrate.commands", "export", "Set new thresholds."),
    "evaluate": Entry("offramp_calibrate.commands", "cpu", "Score a model on labelled images."),
    "audit": Entry("offramp_calibrate.commands", "cpu", "Check a model on unlabelled images."),
    "predict": Entry("offramp.commands", "cpu", "Classify images."),
    "inspect": Entry("offramp.commands", "cpu", "Show what a model holds."),
    "bench": Entry("offramp.commands", "cpu", "Time a model and its stages on this machine."),
    "pack": Entry("offramp_export.packing", "export", "Write a model as one ONNX file."),
    "serve": Entry("offramp.server.commands", "serve", "Serve a model over HTTP."),
}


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
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in COMMANDS.items()])


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="offramp")
def offramp() -> None:
    """Make pretrained image classifiers faster with early exits."""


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
