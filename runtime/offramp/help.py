"""The layout of `--help`: examples first, and then the options under headings."""

from collections.abc import Callable, Sequence
from typing import Any

import click

type Function = Callable[..., Any]

EVERYDAY = "Everyday options"


class GroupedCommand(click.Command):
    def __init__(self, *arguments: Any, examples: Sequence[str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_examples(formatter, self.examples)
        groups: dict[str, list[tuple[str, str]]] = {EVERYDAY: []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                groups.setdefault(getattr(parameter, "heading", EVERYDAY), []).append(row)
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows, col_max=24)


def command(name: str, *examples: str) -> Callable[[Callable[..., Any]], GroupedCommand]:
    """`click.command`, with whole command lines to show as examples."""
    return click.command(name, cls=GroupedCommand, examples=examples)


def heading(title: str) -> Callable[[Function], Function]:
    """List the options below this decorator, as far as the next heading, under `title`."""

    def add(function: Function) -> Function:
        for parameter in vars(function)["__click_params__"]:  # decorators apply from the bottom up
            vars(parameter).setdefault("heading", title)
        return function

    return add


def write_examples(formatter: click.HelpFormatter, examples: Sequence[str]) -> None:
    """They are never wrapped, so that they can be copied."""
    with formatter.section("Examples" if len(examples) > 1 else "Example"):
        for example in examples:
            formatter.write(f"{' ' * formatter.current_indent}{example}\n")
