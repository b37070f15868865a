"""What each candidate exit costs, from a profile timed here or on another machine."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from offramp.devices.choosing import Device
from offramp.devices.profiles import Lane, Part, Profile, time_lanes
from offramp_calibrate.scaling import Scaling
from offramp_export.backbones.backbone import Backbone
from offramp_export.graph.building import Builder
from offramp_export.lanes.cache import digest_of
from offramp_export.lanes.exits import Exit, lanes_of
from offramp_export.lanes.features import Extractor
from offramp_export.lanes.slicing import feature_count
from offramp_export.write.heads import HeadGraph, affine, scaled
from offramp_export.write.stages import Ending, stage_graphs

log = logging.getLogger(__name__)

_MOST_TIMED_WEIGHTS = 2**21  # in a head; larger ones, dozens at once, would fill the memory
_LEAST_TOLL = 0.02  # milliseconds a batch: a call into ONNX Runtime


class Cost(NamedTuple):
    """Milliseconds an image."""

    reach: float  # of the backbone, from the image to the cut
    toll: float  # of pooling, the head and the hand-over


def time_exits(
    extractor: Extractor, exits: Sequence[Exit], head_rows: int, device: Device
) -> Profile:
    log.info("Timing %d exits on the %s.", len(exits), device.kind.upper())
    blank = blank_profile(extractor, exits, head_rows)
    lanes = dict(zip(blank.lanes, lanes_of(exits), strict=True))

    def graphs_of(lane: Lane) -> list[bytes]:
        graphs = lane_graphs(extractor, lanes[lane], blank.head_rows)
        return [graph.SerializeToString() for graph in graphs]

    # A CPU is noisy. A GPU is steady, but has little memory.
    return time_lanes(blank, graphs_of, device, together=device.kind == "cpu")


def blank_profile(extractor: Extractor, exits: Sequence[Exit], head_rows: int) -> Profile:
    backbone = extractor.backbone
    widest = max(_width(extractor, exit) for exit in exits)
    return Profile(
        profile_format=1,
        backbone=backbone.name,
        architecture=architecture_of(backbone),
        image_size=backbone.size,
        batchable=backbone.batchable,
        head_rows=max(2, min(head_rows, _MOST_TIMED_WEIGHTS // widest)),
        lanes=tuple(
            Lane(*lane[0].lane, tuple(Part(x.cut.work, _width(extractor, x)) for x in lane))
            for lane in lanes_of(exits)
        ),
    )


def architecture_of(backbone: Backbone) -> str:
    ends = [(cut.shape, round(cut.work, 3)) for cut in backbone.cuts if cut.ends_block]
    return digest_of(backbone.size, ends)


def lane_graphs(
    extractor: Extractor, exits: Sequence[Exit], head_rows: int
) -> list[onnx.ModelProto]:
    """A stage for each exit of a lane, and then the whole lane as one."""
    return [
        *blank_stages(extractor, exits, head_rows),
        *blank_stages(extractor, exits[-1:], head_rows),
    ]


def blank_stages(
    extractor: Extractor, exits: Sequence[Exit], head_rows: int
) -> list[onnx.ModelProto]:
    """Their heads have the right size but no meaning."""
    endings = [Ending(_blank_head(_width(extractor, exit), head_rows)) for exit in exits]
    return stage_graphs(extractor, exits, endings, head_rows, "margin")


def cost_of(profile: Profile, extractor: Extractor, exit: Exit, head_rows: int) -> Cost:
    """An exit that the profile lacks lies between those that it has, by work and by pixels."""
    lanes = [lane for lane in profile.lanes if lane.precision == exit.precision]
    lanes.sort(key=lambda lane: lane.size)
    width = _width(extractor, exit) * head_rows / profile.head_rows
    reaches, tolls = zip(*(_cost_in(lane, exit.cut.work, width) for lane in lanes), strict=True)
    pixels, areas = math.prod(exit.size), [math.prod(lane.size) for lane in lanes]
    reach, toll = np.interp(pixels, [0, *areas], [0, *reaches]), np.interp(pixels, areas, tolls)
    return Cost(float(reach) / profile.batch_size, float(toll) / profile.batch_size)


def _cost_in(lane: Lane, work: float, width: float) -> Cost:
    """What the parts take longer than the whole is the tolls of the early exits."""
    works, widths, laps = np.array([(x.work, x.width, x.milliseconds) for x in lane.parts]).T
    sizes = 1 + widths / widths.mean()  # half of a usual toll is fixed, and half follows the head
    unit = (laps.sum() - lane.milliseconds) / sizes[:-1].sum() if len(laps) > 1 else 0
    unit = max(unit, _LEAST_TOLL / 2)
    reaches = np.cumsum(np.maximum(laps - unit * sizes, 0))
    reach = np.interp(work, [0, *works], [0, *reaches])
    return Cost(float(reach), float(unit * (1 + width / widths.mean())))


def _width(extractor: Extractor, exit: Exit) -> int:
    return feature_count(extractor.backbone, exit.cut, exit.size, extractor.pooling)


def _blank_head(width: int, rows: int) -> HeadGraph:
    def add(graph: Builder, features: str) -> str:
        row = np.linspace(1, 2, width, dtype=np.float32)
        unit = scaled(graph, features, Scaling(row, row))
        return affine(graph, unit, np.broadcast_to(row, (rows, width)), np.ones(rows))

    return add
