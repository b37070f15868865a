"""--reject on classes that were held out of training: what is refused, and what slips out early."""

from pathlib import Path

import click
import numpy as np

import offramp
from benchmarks.backbones import backbone_file
from benchmarks.cases import Workshop, split_option, workshop_options
from benchmarks.classifiers import classifier, stock_head
from benchmarks.headline import CASES
from benchmarks.peers import PEER_IMAGES, onnx_runtime, race
from benchmarks.results import Result
from benchmarks.splits import of_classes, shuffled, some_classes, write_list
from offramp.data.datasets import Dataset
from offramp_export import export
from offramp_export.lanes.networks import range_sample

_TESTED = 20  # images a class
_TIMED = 400


def on_known(model: offramp.Model, test: Dataset) -> Result:
    answers = [prediction.label for prediction in model.predict_many(test.paths)]
    right = [given == own for given, own in zip(answers, test.labels, strict=True) if given]
    return {
        "known_images": len(answers),
        "known_rejected": answers.count(None) / len(answers),
        "right_when_answered": float(np.mean(right)),
    }


def on_strangers(model: offramp.Model, test: Dataset) -> Result:
    """An image slips out if it leaves early, though the last exit would have rejected it."""
    rejected = slipped = 0
    for path in test.paths:
        image = model.recipe.read(path)
        prediction = model.predict(image)
        rejected += prediction.label is None
        if prediction.exit != len(model.stages):
            *_, last = model.every_stage([image])
            slipped += int(last.confidence[0] <= model.stages[-1].threshold)
    count = len(test.paths)
    return {"strangers": count, "strangers_rejected": rejected / count, "slipped": slipped / count}


@click.command(help=__doc__)
@click.option("--known", default=82, help="How many of the classes to train on.")
@split_option
@workshop_options
def main(known: int, seeds: tuple[int, ...], work: Path, **data: str | None) -> None:
    shop, case = Workshop(work, data), CASES["resnet50"]._replace(tested=_TESTED)
    backbone, folder = backbone_file(case.backbone, work), work / "rejecting"
    for seed in seeds:
        with shop.open(case, seed, "rejection") as (job, test):
            # With the images that INT8 is fitted to, it shares the headline's cached features.
            always = {picture.label for picture in range_sample(job.split.pictures)}
        train = some_classes(shop.split(case, seed)[0], known, seed, always)
        export(
            backbone, write_list(train, work / "rejecting.csv"), folder, reject=True, device="cpu"
        )
        model, ours = offramp.load(folder, "cpu"), of_classes(test, train.classes)
        others = of_classes(test, {*test.classes} - {*train.classes})
        images = [model.recipe.read(path) for path in shuffled(ours).paths[:_TIMED]]
        result = on_known(model, ours) | on_strangers(model, others)
        result["plan"] = [stage.exit for stage in model.stages]
        peers = onnx_runtime(classifier(backbone, [stock_head()], model.recipe), "ORT FP32")
        entrants = {name: (peer, images[:PEER_IMAGES]) for name, peer in peers.items()}
        result["ms"] = race({"Offramp": (model.predict, images), **entrants})[0]
        shop.results.put(f"rejection-{known}", seed, result)


if __name__ == "__main__":
    main()
