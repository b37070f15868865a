"""Small defects can vanish at a backbone's native size. Find out whether more pixels pay."""

import logging
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from msgspec import structs

from offramp.errors import ImageError
from offramp.images.reading import count_pixels
from offramp_calibrate.evidence import UNKNOWN
from offramp_export.lanes.exits import MOST_ENLARGED, Lane
from offramp_export.lanes.networks import Networks
from offramp_export.plan.candidates import candidate_exits, larger_lanes
from offramp_export.plan.job import Job
from offramp_export.plan.panel import Panel, Scored
from offramp_export.plan.split import Split

log = logging.getLogger(__name__)

_TRIAL_IMAGES, _MEASURED_FILES = 600, 50
_TRIAL_WORK = 8e8  # multiplications at the native size; the largest network under this is tried


def with_detail(job: Job) -> Job:
    """The job on larger images, if the photos have more pixels and one backbone gains by them."""
    sample = job.split.sample(_TRIAL_IMAGES, job.request.seed)
    sample = sample.take(np.flatnonzero(sample.labels != UNKNOWN))
    side = min(_usual_side(sample), MOST_ENLARGED * min(job.networks.pixels.size))
    lanes = [lane for backbone in job.backbones for lane in larger_lanes(backbone, side)]
    if not lanes:
        return job
    work = {lane: Lane.native(lane.backbone).multiplications for lane in lanes}
    limit = max(_TRIAL_WORK, min(work.values()))
    lane = max((lane for lane in lanes if work[lane] <= limit), key=work.__getitem__)
    if min(lane.size) <= min(job.networks.pixels.size):
        return job

    panel, trial = Panel(job, sample), _enlarged(job, sample, min(lane.size))
    native, larger = (
        _best(panel, Lane.native(lane.backbone)),
        _best(Panel(trial, trial.split), lane),
    )
    pays = panel.is_plainly_worse(native, larger)
    log.info(
        "On a sample, %s is right on %.1f%% at %d px, and on %.1f%% at its own size: %s.",
        *(lane.backbone.name, 100 * larger.accuracy, min(lane.size), 100 * native.accuracy),
        "larger lanes are tried too" if pays else "no clear gain",
    )
    return _enlarged(job, job.split, min(lane.size)) if pays else job


def _usual_side(split: Split) -> int:
    sides = []
    for picture in split.pictures[:: 1 + len(split.pictures) // _MEASURED_FILES]:
        with suppress(ImageError):  # it was read a moment ago, and may be gone
            sides.append(math.isqrt(count_pixels(picture.path)))
    return int(np.median(sides or [0]))


def _best(panel: Panel, lane: Lane) -> Scored:
    scores = panel.screen(candidate_exits(lane, "max-average"))
    return min(scores.values(), key=lambda each: each.misfit)


def _enlarged(job: Job, split: Split, side: int) -> Job:
    old = job.networks
    height, width = (round(length * side / min(old.pixels.size)) for length in old.pixels.size)
    recipes = {x: structs.replace(y, height=height, width=width) for x, y in old.recipes.items()}
    pixels, pictures = old.pixels.again(split.pictures, next(iter(recipes.values())))
    networks = Networks(recipes, pictures, pixels, old.device, old.cache)
    return replace(
        job, split=replace(split, pictures=pictures), networks=networks, larger_side=side
    )
