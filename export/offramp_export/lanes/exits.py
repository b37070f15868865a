"""An exit: a cut, at an input size, in a precision."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from offramp.errors import UsageError
from offramp_export.backbones.backbone import Backbone, Size
from offramp_export.backbones.cuts import Cut


@dataclass(frozen=True)
class Exit:
    cut: Cut
    size: Size
    precision: str = "fp32"

    @property
    def lane(self) -> tuple[Size, str]:
        """Exits of one lane share a pass through the backbone."""
        return self.size, self.precision

    @property
    def name(self) -> str:
        return f"{self.cut.name}@{min(self.size)}"

    def __str__(self) -> str:
        return f"{self.name} ({self.precision})"


def pooled_for(backbone: Backbone, exit: Exit) -> Exit:
    """The exit itself or, for a classifier, whose scores say little of a stranger, its input."""
    return exit if exit.cut.gives == "features" else replace(exit, cut=backbone.cuts[-1])


def lanes_of(exits: Iterable[Exit]) -> list[list[Exit]]:
    """The distinct exits, lane by lane, each lane from shallow to deep."""
    ordered = sorted(set(exits), key=lambda exit: (exit.lane, exit.cut.position))
    return [list(lane) for _, lane in groupby(ordered, key=lambda exit: exit.lane)]


def parse_exits(backbone: Backbone, names: str | Sequence[str]) -> list[Exit]:
    """Read `LAYER` and `LAYER@SIDE` names, and keep their order."""
    names = names.split(",") if isinstance(names, str) else names
    exits = [_parse_exit(backbone, name.strip()) for name in names if name.strip()]
    if not exits:
        raise UsageError("--exits needs at least one exit.")
    for index, exit in enumerate(exits):
        same_size = [earlier for earlier in exits[:index] if earlier.size == exit.size]
        if not same_size:
            continue
        if same_size[-1] is not exits[index - 1]:
            raise UsageError(f"List {exit.name} right after the other exits of its size.")
        if same_size[-1].cut.position >= exit.cut.position:
            raise UsageError(
                f"{exit.name} does not lie deeper than {same_size[-1].name}. "
                "List the exits of one size from shallow to deep, each once."
            )
    return exits


def _parse_exit(backbone: Backbone, name: str) -> Exit:
    layer, at, side = name.rpartition("@")
    if not at or name in backbone.layers:
        return Exit(backbone.cut(name), backbone.size)
    native = min(backbone.size)
    if not side.isdecimal() or not 0 < int(side) <= native:
        raise UsageError(f"In {name!r}, the size after @ must be a whole number up to {native}.")
    exit = Exit(backbone.cut(layer), backbone.scaled(int(side)))
    if backbone.geometry(exit.size) is None:
        raise UsageError(
            f"The backbone cannot run at {side} px, so {name!r} cannot be an exit. "
            "Try a larger size, or leave the size out."
        )
    return exit
