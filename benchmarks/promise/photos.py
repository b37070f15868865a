"""The paths that scores cannot show, since their danger lies in how the heads are fitted.

Each draw is a real export, up to its plan and thresholds, from some photos of a folder. It is
scored on the other photos, so these losses carry some test noise.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.backbones import backbone_file
from benchmarks.held_out import plan_outcomes, reference_answers
from benchmarks.promise.paths import Result
from benchmarks.splits import write_list
from offramp.data.datasets import Dataset, read_dataset
from offramp.progress import track
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.samples import class_numbers
from offramp_export.loading import load
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, with_groups
from offramp_export.plan.costs import time_exits
from offramp_export.plan.space import space_of

_BACKBONE, _SIDE = "resnet18", 128  # small, so that hundreds of exports take minutes


def _crop(photo: Image.Image, random: np.random.Generator) -> Image.Image:
    side = random.uniform(0.8, 1)
    x, y = random.uniform(0, 1 - side, 2)
    return photo.crop(tuple(np.multiply([x, y, x + side, y + side], photo.size * 2)))


def _augment(photo: Image.Image, random: np.random.Generator) -> Image.Image:
    photo = ImageOps.mirror(photo) if random.random() < 0.5 else photo
    photo = photo.rotate(
        random.choice([0, 90, 270]) + random.uniform(-15, 15), Image.Resampling.BILINEAR
    )
    return ImageEnhance.Brightness(_crop(photo, random)).enhance(random.uniform(0.85, 1.15))


class PhotoPath(NamedTuple):
    photos: int  # that an export is given
    alpha: float
    copies: int = 1  # of each photo
    alter: Callable[[Image.Image, np.random.Generator], Image.Image] = lambda photo, random: photo
    name: str = "{photo}-{copy}.jpg"
    names_groups: bool = False
    options: dict[str, Any] = {}  # noqa: RUF012


PHOTO_PATHS = {
    "photos": PhotoPath(600, 0.02),
    "altered-copies": PhotoPath(210, 0.05, 3, _augment, "{photo}_jpg.rf.{copy:032x}.jpg"),
    "unnamed-copies": PhotoPath(210, 0.05, 3, _augment),
    "paper-groups": PhotoPath(
        400, 0.05, 3, _crop, names_groups=True, options={"method": "paper", "rule": "harms"}
    ),
}


def exports(folder: str, name: str, draws: int, seed: int, work: Path) -> Iterator[Result]:
    """Every export is tested on unaltered photos."""
    path, photos = PHOTO_PATHS[name], read_dataset(folder, "fit")
    copies = _write_copies(photos, path, work / name)
    options = Options(
        alpha=path.alpha, input_size=_SIDE, precision="fp32", device="cpu", **path.options
    )
    listed = write_list(copies, work / f"{name}.csv", path.names_groups)
    with load([str(backbone_file(_BACKBONE, work))], listed, options) as job:
        pictures, originals = job.split.pictures, job.networks.pixels.read(photos)
        space, (backbone,), classes = space_of(job), job.backbones, job.task.classes
        lanes = (space.main_lane, space.other_lanes)
        exits = [
            x for of in lanes for pooling in job.request.poolings for x in of(backbone, pooling)
        ]
        job.features.extract(exits, [*pictures, *originals])
        timed = [exit for exit in exits if exit.pooling == job.request.poolings[0]]
        job = replace(job, profile=time_exits(job.networks, timed, len(classes), job.device))
        source = dict(zip((each.absolute() for each in copies.paths), copies.groups, strict=True))
        for number in track(range(draws), "Draws", draws):
            order = np.random.default_rng([seed, number]).permutation(len(originals))
            drawn = {str(originals[row].path) for row in order[: path.photos]}
            rows = np.flatnonzero([source[each.path] in drawn for each in pictures])
            plan = make_plan(with_groups(replace(job, split=job.split.take(rows))))
            test = [originals[row] for row in order[path.photos :]]
            labels = class_numbers([picture.label for picture in test], classes)
            (leaves, ours), theirs = plan_outcomes(plan, test), reference_answers(plan, test)
            overall = np.mean(theirs == labels) - np.mean(ours == labels)
            macro = macro_accuracy(labels, theirs) - macro_accuracy(labels, ours)
            early = float(np.mean(leaves < len(plan.exits) - 1))
            yield Result(max(overall, macro), early, not plan.choice.evidence.last_is_reference)


def _write_copies(photos: Dataset, path: PhotoPath, folder: Path) -> Dataset:
    """Each copy's group is its photo."""
    folder.mkdir(parents=True, exist_ok=True)
    copies, random = Dataset([], [], []), np.random.default_rng(0)
    for number, (file, label) in enumerate(zip(photos.paths, photos.labels, strict=True)):
        with Image.open(file) as opened:
            photo = opened.convert("RGB")
        for copy in range(path.copies):
            copies.paths.append(folder / path.name.format(photo=number, copy=copy))
            path.alter(photo, random).save(copies.paths[-1], quality=92)
            copies.labels.append(label)
            copies.groups.append(str(file))
    return copies
