"""--fine-tune: train the backbone on half of the images, and keep the rest to test exits on."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from offramp.errors import UsageError
from offramp.extras import needs_extra
from offramp.files import writing
from offramp_calibrate.samples import Picture
from offramp_export.backbones.backbone import Backbone, Size, from_onnx, is_named
from offramp_export.lanes.cache import Cache
from offramp_export.plan.candidates import spaced_exits
from offramp_export.plan.jobs import Job
from offramp_export.plan.panel import Panel

log = logging.getLogger(__name__)


def check_tunable(spec: str) -> None:
    if not is_named(spec) and Path(spec).suffix.lower() not in (".keras", ".h5", ".hdf5"):
        raise UsageError(
            "--fine-tune trains in Keras, so it needs a .keras or .h5 file, keras:APPLICATION or "
            f"hf://OWNER/PRESET, not {spec}."
        )


def fine_tune(spec: str, job: Job, cache: Cache) -> tuple[Backbone, list[Picture]]:
    """The tuned backbone, and the pictures that it saw. The cache keeps it, and its checkpoint."""
    with needs_extra("tensorflow"):
        from offramp_export.backbones.keras_source import converting, loading, training

    backbone, options = job.extractor.backbone, job.options
    exits = job.named or spaced_exits(backbone)
    if nameless := [exit for exit in exits if exit.cut.name not in backbone.layers]:
        raise UsageError(
            f"{nameless[0].name} lies inside a Keras layer, where no head can be trained. "
            "Name layers with --exits."
        )
    taps = [training.Tap(exit.cut.name, exit.size) for exit in exits]
    rows = _training_rows(job)
    pictures, labels = [job.pictures[row] for row in rows], job.labels[rows]
    schedule = training.Schedule(
        options.frozen_epochs, options.epochs, options.learning_rate, options.seed
    )
    examples = [(each.hash, each.label) for each in pictures]
    folder = cache.entry(job.extractor.network("fp32").digest, "tuned", taps, schedule, examples)
    result, checkpoint = folder / "backbone.onnx", folder / "checkpoint.npz"

    def inputs(chosen: Sequence[int], size: Size) -> Iterable[NDArray[Any]]:
        return job.extractor.inputs([pictures[row] for row in chosen], size)

    if not result.exists():
        log.info("Fine-tuning on %d images; the others will test the exits.", len(pictures))
        with converting.quiet():
            network = loading.load(spec, backbone.size)
        training.Tuner(network, taps, inputs, labels).tune(schedule, checkpoint)
        with writing(result) as scratch:
            onnx.save(converting.convert_network(network), scratch, "protobuf")
        checkpoint.unlink(missing_ok=True)
    return from_onnx(onnx.load(result), backbone.name, backbone.size), pictures


def _training_rows(job: Job) -> list[int]:
    """A stratified half of the labelled images, with near-duplicates kept on one side."""
    folds = Panel(job, range(len(job.pictures)), []).trainer.folds(2)
    return list(np.flatnonzero(folds == 0).tolist())
