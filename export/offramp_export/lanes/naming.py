"""Exits as the user names them, in --exits."""

from collections.abc import Sequence

from offramp.errors import UsageError
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.sources import short_name
from offramp_export.lanes.exits import MOST_ENLARGED, Exit, Lane


def parse_exits(
    backbones: Sequence[Backbone], names: str | Sequence[str], pooling: str
) -> list[Exit]:
    """Read names of the form `[BACKBONE:]LAYER[@SIDE]`, and keep their order."""
    names = names.split(",") if isinstance(names, str) else names
    exits = [_parse_exit(*_owner(backbones, x.strip()), pooling) for x in names if x.strip()]
    if not exits:
        raise UsageError("--exits needs at least one exit.")
    for index, exit in enumerate(exits):
        same_lane = [earlier for earlier in exits[:index] if earlier.lane == exit.lane]
        if not same_lane:
            continue
        if same_lane[-1] is not exits[index - 1]:
            raise UsageError(
                f"List {exit.name} right after the other exits of its backbone and size."
            )
        if same_lane[-1].cut.position >= exit.cut.position:
            raise UsageError(
                f"{exit.name} does not lie deeper than {same_lane[-1].name}. "
                "List the exits of one size from shallow to deep, each once."
            )
    return exits


def _owner(backbones: Sequence[Backbone], name: str) -> tuple[Backbone, str]:
    """The backbone that a name is of, and the rest of the name."""
    for backbone in backbones:
        prefix = backbone.prefix or f"{short_name(backbone.name)}:"
        if name.lower().startswith(prefix.lower()) and name not in backbone.layers:
            return backbone, name[len(prefix) :]
    if len(backbones) > 1:
        raise UsageError(
            f"Say which backbone {name!r} is of, by starting it with one of: "
            f"{', '.join(each.prefix for each in backbones)}"
        )
    return backbones[0], name


def _parse_exit(backbone: Backbone, name: str, pooling: str) -> Exit:
    layer, at, side = name.rpartition("@")
    if not at or name in backbone.layers:
        return Exit(Lane.native(backbone), backbone.cut(name), pooling)
    most = MOST_ENLARGED * min(backbone.size)
    if not side.isdecimal() or not 0 < int(side) <= most:
        raise UsageError(f"In {name!r}, the size after @ must be a whole number up to {most}.")
    exit = Exit(Lane(backbone, backbone.scaled(int(side))), backbone.cut(layer), pooling)
    if not backbone.reaches(exit.cut, exit.lane.size):
        raise UsageError(
            f"The backbone cannot run at {side} px as far as that, so {name!r} cannot be an exit. "
            "Try a larger size, or leave the size out."
        )
    return exit
