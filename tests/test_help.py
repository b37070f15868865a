import dataclasses
import inspect
import re
import shlex

import click
import pytest

from offramp.cli import COMMANDS, EXAMPLES, offramp
from offramp.help import EVERYDAY
from offramp_export import Options

every_command = pytest.mark.parametrize("name", COMMANDS)


def command_named(name):
    return offramp.get_command(click.Context(offramp), name)


def options_of(name):
    return [each for each in command_named(name).params if isinstance(each, click.Option)]


def sections(text):
    """The lines under each heading of a help page."""
    return dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", text, re.MULTILINE))


def flags_in(section):
    return re.findall(r"^  (?:-h, )?(--[a-z-]+)", section, re.MULTILINE)


@every_command
def test_every_option_is_explained_once_under_its_heading(cli, name):
    status, text, _ = cli(name, "--help")
    shown = sections(text)
    examples, first, *_ = shown
    assert (status, examples.rstrip("s"), first) == (0, "Example", EVERYDAY)
    for option in options_of(name):
        assert re.match(r"[A-Z].+\.", option.help)
        under = [title for title, lines in shown.items() if option.opts[0] in flags_in(lines)]
        assert under == [option.heading]
    assert max(len(flags_in(lines)) for lines in shown.values()) <= 8
    assert max(map(len, text.splitlines())) <= 80


@every_command
def test_the_examples_are_shown_whole_and_parse(cli, name):
    command, text = command_named(name), cli(name, "-h")[1]
    assert command.examples
    for example in command.examples:
        assert f"\n  {example}\n" in text
        program, called, *arguments = shlex.split(example)
        assert (program, called) == ("offramp", name)
        command.make_context(name, arguments)


def test_the_program_lists_every_command_and_the_everyday_ones_first(cli):
    shown = sections(cli("--help")[1])
    assert shown.pop("Examples").splitlines() == [f"  {example}" for example in EXAMPLES]
    del shown["Options"]
    listed = re.findall(r"^  (\w+)", "".join(shown.values()), re.MULTILINE)
    assert listed == list(COMMANDS)
    assert listed[:2] == ["export", "predict"]


def test_export_starts_with_what_everyone_needs_and_ends_with_the_paper(cli):
    _, first, *_, last = sections(cli("export", "--help")[1]).values()
    assert flags_in(first)[:3] == ["--data", "--out", "--alpha"]
    assert "--method" in flags_in(last)


def test_export_has_an_option_for_each_setting_with_the_same_default():
    given = command_named("export").make_context("export", ["--out", "model"]).params
    settings = {field.name: field.default for field in dataclasses.fields(Options)}
    assert given.keys() == {"backbones", "data", "out", *settings}
    assert {x: given[x] or None for x in settings} == {x: y or None for x, y in settings.items()}


@pytest.mark.parametrize("name", ["inspect", "pack", "exits", "kit"])
def test_a_command_that_runs_no_image_takes_no_hardware_options(name):
    names = {option.name for option in options_of(name)}
    assert names.isdisjoint({"device", "threads", "batch_size"})
    assert names <= inspect.signature(command_named(name).callback).parameters.keys()
