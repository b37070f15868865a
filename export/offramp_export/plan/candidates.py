"""Which exits are worth a look: cuts × input sizes × precisions."""

import logging

from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut, evenly_spaced
from offramp_export.graph.image_input import Size
from offramp_export.lanes.exits import Exit, Lane

log = logging.getLogger(__name__)

_CUTS = 12
_SIZE_SHARES = (2 / 7, 3 / 7, 4 / 7, 5 / 7)  # of the native side: 64, 96, 128 and 160 of 224
_SPACED_DEPTHS = (0.6, 0.8, 1.0)
_STRIDE = 32


def candidate_exits(lane: Lane, pooling: str) -> list[Exit]:
    return [Exit(lane, cut, pooling) for cut in _candidate_cuts(lane.backbone)]


def smaller_lanes(backbone: Backbone, least_side: int) -> list[Lane]:
    sizes = smaller_sizes(backbone, least_side)
    if not sizes and _smaller_sides(backbone, least_side):
        log.info(
            "%s only runs at its native size, so its exits differ in depth alone.", backbone.name
        )
    return [Lane(backbone, size) for size in sizes]


def spaced_exits(backbone: Backbone, pooling: str) -> list[Exit]:
    """A few exits at the native size, for where none are named and none can be searched for."""
    cuts = evenly_spaced(backbone.cuts, _SPACED_DEPTHS)
    return [Exit(Lane.native(backbone), cut, pooling) for cut in cuts]


def smaller_sizes(backbone: Backbone, least: int) -> list[Size]:
    sizes = map(backbone.scaled, _smaller_sides(backbone, least))
    return [size for size in sizes if backbone.geometry(size)]


def _candidate_cuts(backbone: Backbone) -> list[Cut]:
    """Block ends spread over the work, closer together in the deep layers that answer best."""
    return evenly_spaced(backbone.cuts, [(k / _CUTS) ** 0.7 for k in range(1, _CUTS + 1)])


def _smaller_sides(backbone: Backbone, least: int) -> list[int]:
    """They differ from the native size by whole strides, so every layer pads as it was trained."""
    native = min(backbone.size)
    sides = {native - _STRIDE * round(native * (1 - share) / _STRIDE) for share in _SIZE_SHARES}
    return [side for side in sorted(sides) if least <= side < native]
