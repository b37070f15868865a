"""--holdout: images that are set aside before anything learns from them."""

import csv
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from offramp.errors import DataError, UsageError
from offramp.files import naming_the_disk, writing
from offramp_calibrate.evidence import UNKNOWN
from offramp_calibrate.samples import Picture
from offramp_export.lanes.networks import Networks
from offramp_export.plan.job import Job

log = logging.getLogger(__name__)

_HEADER = ["path", "label", "held out by offramp"]
_LEAST_KEPT = 2  # groups of each class


def holding_out(job: Job, share: float) -> Job:
    """Whole groups, about that share of each class. Added images change the choice little."""
    split, held = job.split, np.zeros(len(job.split.labels), bool)
    order = split.order(job.request.seed)
    members = defaultdict(list)
    for row, group in enumerate(split.groups):
        members[group].append(row)
    for label in set(split.labels) - {UNKNOWN}:
        own = split.labels == label
        lacking = share * own.sum() - held[own].sum()
        for group in list(dict.fromkeys(split.groups[order[own[order]]]))[:-_LEAST_KEPT]:
            rows = members[group]
            if not held[rows[0]] and (count := own[rows].sum()) <= 2 * lacking:
                held[rows], lacking = True, lacking - count
    aside = split.take(np.flatnonzero(held & (split.labels != UNKNOWN))).pictures
    if not aside:
        raise DataError("No image can be set aside: they are too few, or all in a few groups.")
    log.info("Set %d images aside.", len(aside))
    kept, old = split.take(np.flatnonzero(~held)), job.networks
    networks = Networks(old.recipes, kept.pictures, old.pixels, old.device, old.cache, job.named)
    return replace(job, split=kept, networks=networks, held_out=aside)


def list_for(model: Path) -> Path:
    """Beside the model, so that its paths are not shipped with it."""
    return model.resolve().with_name(f"{model.resolve().name}.holdout.csv")


def check_list_target(path: Path) -> None:
    if path.exists():
        with path.open("rb") as file:
            if file.readline().strip() != ",".join(_HEADER).encode():
                raise UsageError(
                    f"{path} is not Offramp's, so it is left alone. Choose another --out."
                )


def write_list(pictures: Sequence[Picture], path: Path) -> None:
    with (
        naming_the_disk(path, "--out"),
        writing(path) as draft,
        draft.open("w", newline="", encoding="utf-8") as file,
    ):
        rows = ((each.path.absolute(), each.label) for each in pictures)
        csv.writer(file).writerows([_HEADER, *rows])
