"""The time and memory of an export with an empty cache, beside one FP32 pass of ResNet-50.

With --images, the data is that many random crops of Caltech-101's photos, in even classes.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import click
import numpy as np
import psutil
from PIL import Image

from benchmarks.backbones import DEFAULT_SET, backbone_file, backbone_specs
from benchmarks.cases import Workshop, workshop_options
from benchmarks.classifiers import classifier, stock_head
from benchmarks.headline import CASES
from benchmarks.peers import onnx_runtime, race
from benchmarks.splits import write_list
from offramp.data.datasets import Dataset, read_dataset
from offramp.format.metadata import Recipe
from offramp.images.reading import read_image
from offramp_export.backbones.preprocessing import PRESETS

_TIMED_IMAGES = 150


def crops(photos: Dataset, count: int, folder: Path) -> Dataset:
    random, made = np.random.default_rng(0), Dataset([], [], [])
    labels = np.array(photos.labels)
    turns = {x: cycle(random.permutation(np.flatnonzero(labels == x))) for x in photos.classes}
    for number, label in enumerate(islice(cycle(photos.classes), count)):
        side = random.uniform(0.75, 1)
        x, y = random.uniform(0, 1 - side, 2)
        with Image.open(photos.paths[next(turns[label])]) as photo:
            box = tuple(np.multiply([x, y, x + side, y + side], photo.size * 2))
            photo.convert("RGB").crop(box).save(folder / f"{number}.jpg", quality=92)
        made.paths.append(folder / f"{number}.jpg")
        made.labels.append(label)
        made.groups.append(None)
    return made


def seconds_and_gigabytes(command: list[str], cache: Path) -> tuple[float, float]:
    """The memory is the peak of the process and its children together."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        command, env=os.environ | {"OFFRAMP_CACHE": str(cache)}, stdout=sys.stderr
    )
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(x.memory_info().rss for x in [process, *process.children(True)]))
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e9


def pass_seconds(train: Dataset, work: Path) -> float:
    """From decoded images, one at a time, in the faster of ONNX Runtime's settings."""
    recipe = Recipe(224, 224, **PRESETS["imagenet"])
    peers = onnx_runtime(
        classifier(backbone_file("resnet50", work), [stock_head()], recipe), "pass"
    )
    images = [read_image(path, recipe.size) for path in train.paths[:_TIMED_IMAGES]]
    return (
        race({name: (x, images) for name, x in peers.items()})[0]["pass"] * len(train.paths) / 1000
    )


@click.command(help=__doc__)
@click.option("--backbone", default=DEFAULT_SET, help="Such as resnet50, or mobilenetv4+resnet50.")
@click.option("--images", type=click.IntRange(300))
@click.option("--cache", type=Path, help="An empty folder to use, if the cache is to be kept.")
@workshop_options
def main(
    backbone: str, images: int | None, cache: Path | None, work: Path, **data: str | None
) -> None:
    shop = Workshop(work, data)
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        train = shop.split(CASES["resnet50"], 0)[0]
        if images:
            train = crops(read_dataset(str(data["caltech"]), "fit"), images, Path(scratch))
        command = [sys.executable, "-m", "offramp", "export", "--device", "cpu"]
        command += ["--data", str(write_list(train, Path(scratch, "train.csv")))]
        command += ["--out", str(work / f"cold-{backbone}")]
        command += (x for spec in backbone_specs(backbone, work) for x in ("--backbone", spec))
        one_pass = pass_seconds(train, work)
        seconds, gigabytes = seconds_and_gigabytes(command, cache or Path(scratch, "cache"))
    result = {"seconds": seconds, "passes": seconds / one_pass, "gigabytes": gigabytes}
    shop.results.put(f"exporting-{backbone}-{len(train.paths)}", 0, result)


if __name__ == "__main__":
    main()
