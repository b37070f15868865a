"""How often the promise holds: a whole plan search on each of many splits, scored on the rest.

python -m benchmarks.promise --caltech FOLDER [SETTING...]
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from benchmarks.backbones import PRESETS, backbone_file
from benchmarks.held_out import plan_answers, reference_answers
from benchmarks.solar_cells import solar_cells
from benchmarks.splits import split, splits, write_list
from offramp.datasets import Dataset, read_dataset
from offramp.devices import choose_device
from offramp.metadata import Recipe
from offramp.terminal import print_table
from offramp_calibrate.evaluation import class_accuracies
from offramp_calibrate.samples import class_numbers, read_pictures
from offramp_export.backbones import load_backbone
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.preprocessing import make_recipe
from offramp_export.selection import choose_fastest

ALPHA = 0.01
_CROPS, _CROP_CLASSES, _CROP_PHOTOS = 4, 20, 30

Splits = list[tuple[Dataset, Dataset]]


def few_images(caltech: Dataset, count: int, recipe: Recipe, work: Path) -> Splits:
    """Caltech-101 at 10 a class, drawn from up to 50 a class."""
    return splits(split(caltech, 50, seed=0)[0], 10, count, recipe)


def rare_class(caltech: Dataset, count: int, recipe: Recipe, work: Path) -> Splits:
    """1,000 solar cells of which 8% are defective."""
    return splits(solar_cells(), {"defective": 80, "working": 920}, count, recipe)


def near_duplicates(caltech: Dataset, count: int, recipe: Recipe, work: Path) -> Splits:
    """Four crops each of 15 photos in 20 classes, with no groups given; tested on other photos."""
    largest = dict(Counter(caltech.labels).most_common(_CROP_CLASSES))
    photos, _ = split(
        caltech, {name: _CROP_PHOTOS * (name in largest) for name in caltech.classes}, 0
    )
    generator, folder = np.random.default_rng(0), work / "crops"
    folder.mkdir(parents=True, exist_ok=True)
    crops = Dataset([], [], [])
    for number, (path, label) in enumerate(zip(photos.paths, photos.labels, strict=True)):
        with Image.open(path) as photo:
            for copy in range(_CROPS):
                side = generator.uniform(0.8, 0.95)
                x, y = generator.uniform(0, 1 - side, 2)
                box = np.multiply([x, y, x + side, y + side], photo.size * 2)
                crops.paths.append(folder / f"{number}_{copy}.jpg")
                photo.crop(tuple(box)).save(crops.paths[-1], quality=92)
                crops.labels.append(label)
                crops.groups.append(str(number))
    return splits(crops, _CROPS * _CROP_PHOTOS // 2, count, recipe)


SETTINGS: dict[str, Callable[[Dataset, int, Recipe, Path], Splits]] = {
    "few-images": few_images,
    "rare-class": rare_class,
    "near-duplicates": near_duplicates,
}


def measure(backbone: Path, recipe: Recipe, parts: Splits, work: Path) -> Iterator[dict[str, Any]]:
    """Overall accuracy weighs the classes as the training images do."""
    pictures = [
        p for part in parts[0] for p in read_pictures(part, None, recipe, choose_device("cpu"))
    ]
    for train, _ in parts:
        options = Options(alpha=ALPHA, device="cpu")
        with open_job(backbone, write_list(train, work / "promise.csv"), options) as job:
            choice = choose_fastest(job)
            trained = {picture.hash for picture in job.pictures}
            test = list({p.hash: p for p in pictures if p.hash not in trained}.values())
            job.extractor.extract(choice.screened, test)  # one pass serves every split's plan
            labels = class_numbers([picture.label for picture in test], job.classes)
            ours, theirs = (
                np.array(list(class_accuracies(labels, answers(job, choice, test)).values()))
                for answers in (plan_answers, reference_answers)
            )
        yield {
            "overall": float(np.average(theirs - ours, weights=np.bincount(job.labels))),
            "macro": float(np.mean(theirs - ours)),
            "groups": len(set(choice.trainer.groups)),
            "plan": [str(exit) for exit in choice.exits],
        }


@click.command()
@click.argument("settings", nargs=-1, type=click.Choice(list(SETTINGS)))
@click.option("--caltech", required=True, type=click.Path(exists=True))
@click.option("--backbone", type=click.Choice(list(PRESETS)), default="resnet18")
@click.option("--splits", "count", default=20)
@click.option("--work", type=Path, default=Path("build/benchmarks"))
def main(settings: tuple[str, ...], caltech: str, backbone: str, count: int, work: Path) -> None:
    file, rows = backbone_file(backbone, work), []
    recipe = make_recipe(load_backbone(file))
    for name in settings or SETTINGS:
        results = []
        parts = SETTINGS[name](read_dataset(caltech, "fit"), count, recipe, work)
        for result in measure(file, recipe, parts, work / name):
            print(json.dumps({"setting": name, **result}), flush=True)
            results.append(result)
        losses = 100 * np.array([[result["overall"], result["macro"]] for result in results])
        over = np.count_nonzero(losses.max(axis=1) > 100 * ALPHA)
        exits = np.mean([len(result["plan"]) for result in results])
        numbers = (f"{value:.2f}" for value in (*losses.mean(axis=0), losses.max(), exits))
        rows.append([name, *numbers, f"{over} of {count}"])
    print_table(["setting", "mean loss", "mean macro loss", "worst", "exits", "over alpha"], rows)


if __name__ == "__main__":
    main()
