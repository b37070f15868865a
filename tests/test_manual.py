import re
import shlex
from pathlib import Path

import click
import pytest

from offramp.cli import COMMANDS, offramp

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def broken_links(page):
    return [
        (target.name, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def command_named(name):
    return offramp.get_command(click.Context(offramp), name)


@every_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# It's `so`\n[1](#its-so) [2](a.md#no) [3](b.md)\n```\n# no\n```\n")
    assert broken_links(page) == [("a.md", "no"), ("b.md", "")]


def test_the_readme_leads_to_every_page():
    assert set(ROOT.resolve().glob("docs/*.md")) <= {file for file, _ in links(ROOT / "README.md")}


@every_page
def test_the_commands_parse(page):
    blocks = FENCED.findall(page.read_text(encoding="utf-8"))
    script = "".join(text for language, text in blocks if language == "sh").replace("\\\n", " ")
    for line in re.findall(r"^ *offramp (.+)", script, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        command_named(name).make_context(name, arguments)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_manual(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    flags = {x.opts[0] for x in command_named(name).params if isinstance(x, click.Option)}
    assert flags - set(re.findall(r"--[a-z-]+", manual)) == set()
