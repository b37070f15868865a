"""What each candidate exit costs, timed on the device."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from offramp.devices import Device
from offramp.executors import open_executor, run_every_stage
from offramp.metadata import known_image
from offramp.timing import Steps, time_steps
from offramp_calibrate.heads import Scaling
from offramp_export.exits import Exit, lanes_of
from offramp_export.features import Extractor
from offramp_export.graphs import Builder
from offramp_export.head_graphs import HeadGraph, linear_head
from offramp_export.slicing import feature_count
from offramp_export.stages import from_image, stage_graphs

log = logging.getLogger(__name__)

_MOST_TIMED_CLASSES = 256  # larger heads, dozens at once, would fill the memory
_LEAST_TOLL = 0.02  # milliseconds a batch: a call into ONNX Runtime
_SECONDS = 1.0


class Cost(NamedTuple):
    """Milliseconds an image."""

    reach: float  # of the backbone, from the image to the cut
    toll: float  # of pooling, the head and the hand-over


def time_exits(
    extractor: Extractor, exits: Sequence[Exit], class_count: int, device: Device
) -> dict[Exit, Cost]:
    """Time each lane as a chain with a stage for every exit, and as one stage.

    What the chain takes longer is the tolls of its early exits.
    """
    log.info("Timing %d exits on the %s.", len(exits), device.kind.upper())
    lanes, timed_classes = lanes_of(exits), min(class_count, _MOST_TIMED_CLASSES)
    laps = []
    # A CPU is noisy, so all its lanes take turns. A GPU is steady, but has little memory.
    for together in [lanes] if device.kind == "cpu" else [[lane] for lane in lanes]:
        plans = (plan for lane in together for plan in (lane, lane[-1:]))
        laps += time_steps([chain(extractor, p, timed_classes, device) for p in plans], _SECONDS)
    costs: dict[Exit, Cost] = {}
    for lane, stages, (whole,) in zip(lanes, laps[::2], laps[1::2], strict=True):
        widths = np.array([_width(extractor, exit) for exit in lane])
        parts = 1 + widths / widths.mean()  # half of a toll is fixed, and half follows the head
        each = (sum(stages) - whole) / parts[:-1].sum() if len(lane) > 1 else 0
        tolls = np.maximum(each * parts, _LEAST_TOLL)
        reaches = np.cumsum(np.maximum(stages - tolls, 0)) / device.batch_size
        tolls *= class_count / timed_classes / device.batch_size
        costs.update(zip(lane, map(Cost, reaches.tolist(), tolls.tolist()), strict=True))
    return costs


def chain(extractor: Extractor, exits: Sequence[Exit], class_count: int, device: Device) -> Steps:
    """One batch through stages for `exits`, whose heads have the right size but no meaning."""
    heads = [_blank_head(_width(extractor, exit), class_count) for exit in exits]
    graphs = stage_graphs(extractor, exits, heads, [False] * len(exits), class_count, "margin")
    executor = open_executor(
        [graph.SerializeToString() for graph in graphs], device, always_full=True
    )
    images = [known_image(extractor.recipe.size)] * device.batch_size
    return partial(run_every_stage, executor, from_image(exits), images)


def _width(extractor: Extractor, exit: Exit) -> int:
    return feature_count(extractor.backbone, exit.cut, exit.size, extractor.pooling)


def _blank_head(width: int, class_count: int) -> HeadGraph:
    def add(graph: Builder, features: str) -> str:
        row = np.linspace(1, 2, width, dtype=np.float32)
        weights = np.broadcast_to(row, (class_count, width))
        return linear_head(graph, features, Scaling(row, row), weights, np.ones(class_count))

    return add
