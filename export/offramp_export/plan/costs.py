"""What each candidate exit costs, from a profile timed here or on another machine."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp.devices.choosing import Device
from offramp.devices.profiles import Part, Profile, TimedLane, time_lanes
from offramp_calibrate.scaling import Scaling
from offramp_export.backbones.backbone import Backbone
from offramp_export.graph.walking import serialised
from offramp_export.lanes.cache import digest_of
from offramp_export.lanes.exits import Exit, by_lane
from offramp_export.lanes.linear import affine, margin, scaled
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.slicing import Ending, Slice, stage_graphs

_MOST_TIMED_WEIGHTS = 2**21  # in a head; larger ones, dozens at once, would fill the memory
_LEAST_OVERHEAD = 0.02  # milliseconds a batch: a call into ONNX Runtime


class Cost(NamedTuple):
    """Milliseconds an image."""

    reach: float  # of the backbone, from the image to the cut
    overhead: float  # of pooling, the head and the hand-over


def time_exits(
    networks: Networks, exits: Sequence[Exit], head_rows: int, device: Device
) -> Profile:
    blank = blank_profile(networks, exits, head_rows)
    lanes = dict(zip(blank.lanes, by_lane(exits).values(), strict=True))

    def graphs_of(lane: TimedLane) -> list[bytes]:
        return list(map(serialised, lane_graphs(networks, lanes[lane], blank.head_rows)))

    # A CPU is noisy. A GPU is steady, but has little memory.
    return time_lanes(blank, graphs_of, device, together=device.kind == "cpu")


def blank_profile(networks: Networks, exits: Sequence[Exit], head_rows: int) -> Profile:
    (backbone,) = networks.recipes
    return Profile(
        profile_format=1,
        backbone=backbone.name,
        architecture=architecture_of(backbone),
        image_size=networks.pixels.size,
        batchable=backbone.batchable,
        head_rows=max(2, min(head_rows, _MOST_TIMED_WEIGHTS // max(x.width for x in exits))),
        lanes=tuple(
            TimedLane(lane.size, lane.precision, tuple(Part(x.cut.work, x.width) for x in members))
            for lane, members in by_lane(exits).items()
        ),
    )


def architecture_of(backbone: Backbone) -> str:
    ends = [(cut.shape, round(cut.work, 3)) for cut in backbone.cuts if cut.ends_block]
    return digest_of(backbone.size, ends)


def lane_graphs(networks: Networks, exits: Sequence[Exit], head_rows: int) -> Iterable[ir.Model]:
    """A stage for each exit of a lane, and then the whole lane as one."""
    yield from blank_stages(networks, exits, head_rows)
    yield from blank_stages(networks, exits[-1:], head_rows)


def blank_stages(networks: Networks, exits: Sequence[Exit], head_rows: int) -> list[ir.Model]:
    """Their heads have the right size but no meaning."""
    return stage_graphs(networks.of, exits, [_blank_ending(exit, head_rows) for exit in exits])


def cost_of(profile: Profile, exit: Exit, head_rows: int) -> Cost:
    """An exit that the profile lacks lies between those that it has, by work and by pixels."""
    lanes = [lane for lane in profile.lanes if lane.precision == exit.lane.precision]
    lanes.sort(key=lambda lane: lane.size)
    width = exit.width * head_rows / profile.head_rows
    reaches, overheads = zip(*(_cost_in(lane, exit.cut.work, width) for lane in lanes), strict=True)
    pixels, areas = math.prod(exit.lane.size), [math.prod(lane.size) for lane in lanes]
    reach = np.interp(pixels, [0, *areas], [0, *reaches])
    overhead = np.interp(pixels, areas, overheads)
    return Cost(float(reach) / profile.batch_size, float(overhead) / profile.batch_size)


def _cost_in(lane: TimedLane, work: float, width: float) -> Cost:
    """The early exits' overheads add up to the stages' total time less the uncut lane's."""
    works, widths, laps = np.array([(x.work, x.width, x.milliseconds) for x in lane.parts]).T
    sizes = 1 + widths / widths.mean()  # half of a usual overhead is fixed, and half is the head's
    unit = (laps.sum() - lane.milliseconds) / sizes[:-1].sum() if len(laps) > 1 else 0
    unit = max(unit, _LEAST_OVERHEAD / 2)
    reaches = np.cumsum(np.maximum(laps - unit * sizes, 0))
    reach = np.interp(work, [0, *works], [0, *reaches])
    return Cost(float(reach), float(unit * (1 + width / widths.mean())))


def _blank_ending(exit: Exit, rows: int) -> Ending:
    def add(graph: Slice) -> list[ir.Value]:
        row = np.linspace(1, 2, exit.width, dtype=np.float32)
        unit = scaled(graph, graph.features(exit.cut, exit.pooling), Scaling(row, row))
        scores = affine(graph, unit, np.broadcast_to(row, (rows, len(row))), np.ones(rows))
        return graph.answer(scores, margin(graph, scores), rows)

    return add
