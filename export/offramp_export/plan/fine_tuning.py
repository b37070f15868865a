"""--fine-tune: train a backbone on half of the images, and keep the rest to test exits on.

It trains towards the labels alone. Training a small network towards a strong one's features too
pays on only one data set of three, and the halved test takes that back: `benchmarks.distillation`.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.errors import UsageError
from offramp_calibrate.evidence import Mask
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.onnx_source import read_onnx
from offramp_export.backbones.sources import tuner_for
from offramp_export.backbones.tuning import Checkpoint, Lesson, Schedule, Tap
from offramp_export.graph.image_input import Size
from offramp_export.lanes.exits import Lane
from offramp_export.plan.candidates import spaced_exits
from offramp_export.plan.job import Job

log = logging.getLogger(__name__)


def fine_tune(job: Job, backbone: Backbone, rows: Mask, schedule: Schedule) -> Backbone:
    """The backbone after training on some rows. The cache keeps it, and its checkpoint."""
    named = [exit for exit in job.named if exit.backbone is backbone]
    exits = named or spaced_exits(backbone, job.request.poolings[0])
    if nameless := [exit for exit in exits if exit.cut.name not in backbone.layers]:
        raise UsageError(
            f"{nameless[0].name} lies inside a Keras layer, where no head can be trained. "
            "Name layers with --exits."
        )
    taps = [Tap(exit.cut.name, exit.lane.size) for exit in exits]
    networks, seen = job.networks, job.split.take(np.flatnonzero(rows))
    examples = [(each.hash, each.label) for each in seen.pictures]
    digest = networks.of(Lane.native(backbone)).digest
    entry = networks.cache.entry(digest, "tuned", taps, schedule, examples)
    checkpoint = Checkpoint(entry)

    def inputs(chosen: Sequence[int], size: Size) -> Iterable[NDArray[Any]]:
        return networks.inputs(Lane(backbone, size), [seen.pictures[row] for row in chosen])

    def train(path: Path) -> None:
        log.info("Fine-tuning on %d images; the others will test the exits.", len(examples))
        lesson = Lesson(taps, inputs, seen.labels, schedule, checkpoint)
        tuner_for(backbone.spec)(backbone.spec, backbone.size, lesson).save(path)

    result = entry.file("backbone.onnx", train)
    checkpoint.clear()
    tuned = Backbone.of(read_onnx(result), backbone.spec, backbone.size)
    return replace(tuned, prefix=backbone.prefix)
