"""Which exits are worth a look: cuts × input sizes × precisions.

Skipping blocks, or a size between whole strides, loses more answers than it saves work.
"""

from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import evenly_spaced
from offramp_export.lanes.exits import MOST_ENLARGED, Exit, Lane

_CUTS = 12
_SIZE_SHARES = (2 / 7, 3 / 7, 4 / 7, 5 / 7)  # of the native side: 64, 96, 128 and 160 of 224
_LEAST_ENLARGED = 1.25
_SPACED_DEPTHS = (0.6, 0.8, 1.0)
_LEAST_DEPTH = 0.1  # a size at which less of the work can run is of no use


def candidate_exits(lane: Lane, pooling: str) -> list[Exit]:
    """Block ends spread over the work, closer together in the deep layers that answer best."""
    cuts = evenly_spaced(lane.cuts, [(k / _CUTS) ** 0.7 for k in range(1, _CUTS + 1)])
    return [Exit(lane, cut, pooling) for cut in cuts]


def spaced_exits(backbone: Backbone, pooling: str) -> list[Exit]:
    """A few exits at the native size, for where none are named and none can be searched for."""
    cuts = evenly_spaced(backbone.cuts, _SPACED_DEPTHS)
    return [Exit(Lane.native(backbone), cut, pooling) for cut in cuts]


def smaller_lanes(backbone: Backbone, least_side: int) -> list[Lane]:
    """Their sides fall from the native by whole strides, so every layer pads as it was trained."""
    native, stride = min(backbone.size), backbone.stride
    sides = {native - stride * round(native * (1 - share) / stride) for share in _SIZE_SHARES}
    sizes = [backbone.scaled(side) for side in sorted(sides) if least_side <= side < native]
    backbone.measure(sizes)
    (shallowest,) = evenly_spaced(backbone.cuts, [_LEAST_DEPTH])
    return [Lane(backbone, size) for size in sizes if backbone.reaches(shallowest, size)]


def larger_lanes(backbone: Backbone, most_side: int) -> list[Lane]:
    """The largest up to that side, if it is well above the native one and can be run."""
    native = min(backbone.size)
    side = min(most_side, MOST_ENLARGED * native)
    size = backbone.scaled(side - (side - native) % backbone.stride)
    is_possible = min(size) >= _LEAST_ENLARGED * native and backbone.reaches(
        backbone.cuts[-1], size
    )
    return [Lane(backbone, size)] if is_possible else []
