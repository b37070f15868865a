"""Which exits are worth a look: cuts × input sizes × precisions."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from offramp.devices.choosing import Device
from offramp.devices.profiles import FAST_PRECISION, Profile
from offramp_export.backbones.backbone import Backbone, Size
from offramp_export.backbones.cuts import Cut, evenly_spaced
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.features import Extractor
from offramp_export.plan.costs import cost_of, time_exits

log = logging.getLogger(__name__)

_CUTS = 12
_SIZE_SHARES = (2 / 7, 3 / 7, 4 / 7, 5 / 7)  # of the native side: 64, 96, 128 and 160 of 224
_SPACED_DEPTHS = (0.6, 0.8, 1.0)
_STRIDE = 32
_LEAST_SPEED_UP = 1.1


def reference_lane(
    backbone: Backbone, named: Sequence[Exit], classifier: Exit | None
) -> list[Exit]:
    """The FP32 exits at the reference's size: the user's if there are any, or else a spread."""
    if named:
        return [exit for exit in named if exit.size == named[-1].size]
    exits = [Exit(cut, backbone.size) for cut in candidate_cuts(backbone)]
    return [*exits, classifier] if classifier else exits


def other_lanes(backbone: Backbone, named: Sequence[Exit], least_side: int) -> list[Exit]:
    if named:
        return [exit for exit in named if exit.size != named[-1].size]
    sizes = smaller_sizes(backbone, least_side)
    if not sizes and _smaller_sides(backbone, least_side):
        log.info("The backbone only runs at its native size, so its exits differ in depth alone.")
    return [Exit(cut, size) for size in sizes for cut in candidate_cuts(backbone)]


def spaced_exits(backbone: Backbone) -> list[Exit]:
    """A few exits at the native size, for where none are named and none can be searched for."""
    return [Exit(cut, backbone.size) for cut in evenly_spaced(backbone.cuts, _SPACED_DEPTHS)]


def candidate_cuts(backbone: Backbone) -> list[Cut]:
    """Block ends spread over the work, closer together in the deep layers that answer best."""
    return evenly_spaced(backbone.cuts, [(k / _CUTS) ** 0.7 for k in range(1, _CUTS + 1)])


def smaller_sizes(backbone: Backbone, least: int) -> list[Size]:
    sizes = map(backbone.scaled, _smaller_sides(backbone, least))
    return [size for size in sizes if backbone.geometry(size)]


def _smaller_sides(backbone: Backbone, least: int) -> list[int]:
    """They differ from the native size by whole strides, so every layer pads as it was trained."""
    native = min(backbone.size)
    sides = {native - _STRIDE * round(native * (1 - share) / _STRIDE) for share in _SIZE_SHARES}
    return [side for side in sorted(sides) if least <= side < native]


def faster_precision(extractor: Extractor, device: Device, profile: Profile | None) -> str | None:
    """INT8 on a CPU and FP16 on a GPU, if this backbone does run faster in it."""
    fast, backbone = FAST_PRECISION[device.kind], extractor.backbone
    whole = in_precisions([Exit(backbone.cuts[-1], backbone.size)], ["fp32", fast])
    profile = profile or time_exits(extractor, whole, 2, device)
    slow_time, fast_time = (sum(cost_of(profile, extractor, exit, 2)) for exit in whole)
    log.info(
        "%s runs the backbone at %.1f times the speed of FP32.", fast.upper(), slow_time / fast_time
    )
    return fast if slow_time > _LEAST_SPEED_UP * fast_time else None


def in_precisions(exits: Sequence[Exit], precisions: Sequence[str]) -> list[Exit]:
    return [replace(exit, precision=precision) for precision in precisions for exit in exits]
