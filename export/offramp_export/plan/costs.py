"""What each candidate exit costs, from a profile timed here or on another machine."""

import math
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from offramp.devices.choosing import Device
from offramp.devices.profiles import Part, Profile, TimedLane, time_lanes
from offramp_calibrate.classifiers import HEADS
from offramp_calibrate.evidence import UNKNOWN
from offramp_calibrate.scaling import Scaling
from offramp_export.backbones.backbone import Backbone
from offramp_export.cache import digest_of
from offramp_export.graph.walking import serialised
from offramp_export.lanes.exits import Exit, by_lane
from offramp_export.lanes.linear import affine, margin, scaled
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.slicing import Ending, Slice, stage_graphs
from offramp_export.plan.job import Job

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

    with networks.cache.scratch() as scratch:

        def graphs_of(lane: TimedLane) -> list[Path]:
            return saved(lane_graphs(networks, lanes[lane], blank.head_rows), scratch)

        # A CPU is noisy. A GPU is steady, but has little memory.
        return time_lanes(blank, graphs_of, device, together=device.kind == "cpu")


def saved(graphs: Iterable[ir.Model], folder: str) -> list[Path]:
    """A session that is opened from bytes keeps them, and so takes twice the memory."""
    paths = []
    for graph in graphs:
        paths.append(Path(folder, f"{uuid.uuid4().hex}.onnx"))
        paths[-1].write_bytes(serialised(graph))
    return paths


def blank_profile(networks: Networks, exits: Sequence[Exit], head_rows: int) -> Profile:
    backbones = list(networks.recipes)
    lanes = (
        TimedLane(
            lane.size,
            lane.precision,
            tuple(Part(exit.cut.work, exit.width) for exit in members),
            backbone=lane.backbone.name,
            architecture=architecture_of(lane.backbone),
            files=f"{backbones.index(lane.backbone) + 1}_",
        )
        for lane, members in by_lane(exits).items()
    )
    return Profile(
        profile_format=1,
        image_size=networks.pixels.size,
        batchable=all(backbone.batchable for backbone in backbones),
        head_rows=max(2, min(head_rows, _MOST_TIMED_WEIGHTS // max(x.width for x in exits))),
        lanes=tuple(lanes),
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
    return stage_graphs(networks.of, exits, [blank_ending(exit, head_rows) for exit in exits])


def cost_of(profile: Profile, exit: Exit, head_rows: int) -> Cost:
    """An exit that the profile lacks lies between those that it has, by work and by pixels."""
    kind = architecture_of(exit.backbone), exit.lane.precision
    lanes = [lane for lane in profile.lanes if (lane.architecture, lane.precision) == kind]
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


def blank_ending(exit: Exit, rows: int) -> Ending:
    def add(graph: Slice) -> list[ir.Value]:
        row = np.linspace(1, 2, exit.width, dtype=np.float32)
        unit = scaled(graph, graph.features(exit.cut, exit.pooling), Scaling(row, row))
        scores = affine(graph, unit, np.broadcast_to(row, (rows, len(row))), np.ones(rows))
        return graph.answer(scores, margin(graph, scores), rows)

    return add


def head_rows(job: Job) -> int:
    """A head has a row of weights for each class, or for each image that it stores."""
    labels = job.split.labels[job.split.labels != UNKNOWN]
    return len(labels if HEADS[job.request.head].stores_images else set(labels))


def profile_for(job: Job, exits: Sequence[Exit]) -> Profile:
    return job.profile or time_exits(job.networks, exits, head_rows(job), job.device)


def costs_of(job: Job, profile: Profile, exits: Iterable[Exit]) -> dict[Exit, Cost]:
    rows = head_rows(job)
    return {exit: cost_of(profile, exit, rows) for exit in exits}
