"""`offramp audit`, and what it compares with."""

import logging
import os
from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np

from offramp.auditing import LOOKS, Sighting, audit, sight, spread_of
from offramp.cascade import stages_to_run
from offramp.data.walking import find_images
from offramp.errors import DataError, ImageError
from offramp.format.metadata import Usual
from offramp.images.decoding import decode_all
from offramp.model import Model
from offramp.progress import track
from offramp_calibrate.evidence import Evidence, Integers, route, shares
from offramp_calibrate.record import Record

log = logging.getLogger(__name__)

_FEWEST_NEWEST = 100


def usual_in(
    record: Record, evidence: Evidence, leaves: Integers, answers: Integers, class_count: int
) -> Usual:
    """On the images of the latest calibration that had enough. `evidence` has any leans."""
    rows, last, looks = np.ones(len(leaves), bool), evidence.exits[-1], record.looks
    if enough := [each for each in evidence.latest() if each.sum() >= _FEWEST_NEWEST]:
        rows, looks = enough[0], looks[-int(enough[0].sum()) :]
    worth = len(np.unique(evidence.groups[rows]))  # related images count once
    measures = {"confidence": last.confidence[rows]} | dict(zip(LOOKS, looks.T, strict=True))
    changed = (answers != last.answers) & (leaves < len(evidence.exits) - 1)
    return Usual(
        images=worth,
        changed=float(changed[rows].mean()),
        exits=tuple(shares(leaves[rows], len(evidence.exits)).tolist()),
        labels=tuple(shares(last.answers[rows], class_count).tolist()),
        measures={name: spread_of(x, min(worth, len(x))) for name, x in measures.items() if len(x)},
    )


def audit_images(
    model: Model, inputs: Sequence[str | os.PathLike[str]], include: Sequence[str] = ()
) -> dict[str, Any]:
    usual, size = model.stages[0].usual or _from_record(model), model.device.batch_size
    paths = list(find_images(inputs, include))
    sightings: list[Sighting] = []
    decoded = decode_all(paths, model.recipe, model.device.threads, 2 * size)
    for batch in batched(zip(paths, track(decoded, "Auditing", len(paths)), strict=True), size):
        for path, error in (each for each in batch if isinstance(each[1], ImageError)):
            log.warning("Skipped %s: %s", path, error)
        if images := [image for _, image in batch if not isinstance(image, ImageError)]:
            sightings += sight(model, images)
    if not sightings:
        raise DataError(f"There are no readable images in {', '.join(map(str, inputs))}.")
    return audit(model.stages[0], usual, sightings) | {"unreadable": len(paths) - len(sightings)}


def _from_record(model: Model) -> Usual:
    """A model of format 1 has it nowhere else."""
    record, thresholds = Record.load(model.folder, model.stages[0]), [np.inf] * len(model.stages)
    for index, _, threshold in stages_to_run(model.stages):
        thresholds[index] = threshold
    routed = route(record.evidence.exits, thresholds)
    return usual_in(record, record.evidence, *routed, len(model.classes))
