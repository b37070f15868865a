"""--keep-head on three uses of ResNet-50: what it loses, and its speed on the real chain.

    labelled    with a head of its own, labels, and MobileNetV4-small before it
    unlabelled  the same without labels
    stock       timm's, with 1,000 classes, against timm's own pipeline; it needs the torch extra

Twenty images a class train that head. Of the rest, the export is given two thirds, and at most 30.
Up to 20 others are unseen.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression

import offramp
from benchmarks.backbones import MOBILENET_V4, backbone_file
from benchmarks.cases import Case, Workshop, split_option, workshop_options
from benchmarks.classifiers import classifier
from benchmarks.headline import whole_network
from benchmarks.peers import PEER_IMAGES, race
from benchmarks.results import Result
from benchmarks.splits import shuffled, split, write_list
from offramp.data.datasets import Dataset
from offramp.terminal import print_table
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import Integers
from offramp_calibrate.publishing import publishing
from offramp_calibrate.samples import class_numbers
from offramp_export.lanes.exits import Lane, whole
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, open_job
from offramp_export.write.folder import write_model

USES = ("labelled", "unlabelled", "stock")
_STOCK, _HEAD = "resnet50.a1_in1k", Case("caltech", 20, "resnet50")
_MOST_GIVEN, _MOST_UNSEEN = 30, 20


def measure(shop: Workshop, use: str, seed: int) -> Result:
    name, folder = f"keep-head-{use}", shop.work / f"keep-head-{use}-{seed}"
    given, unseen = _images(shop, seed)
    specs: list[str | Path] = [f"timm:{_STOCK}"]
    settings: dict[str, Any] = {}
    if use != "stock":
        specs = [backbone_file(MOBILENET_V4, shop.work), _own_classifier(shop, seed)]
        settings = {"fit": "squash", "preprocess": "imagenet"}
    data = write_list(given, folder.with_suffix(".train.csv"))
    if use != "labelled":  # one label for all is as good as none
        write_list(Dataset(given.paths, ["-"] * len(given.paths), given.groups), data)

    with open_job(specs, data, Options(keep_head=True, device="cpu", **settings)) as job:
        plan = make_plan(job)
        with publishing(folder) as draft:
            write_model(draft, plan)
        peers = whole_network(job)
        if use == "stock":
            own = _timms_answers(unseen.paths)
        else:
            pictures = job.networks.pixels.read(unseen)
            unseen = Dataset([x.path for x in pictures], [str(x.label) for x in pictures], [])
            own = job.features.of(plan.choice.reference, pictures).argmax(axis=1)

    model = offramp.load(folder, "cpu")
    images = [model.recipe.read(path) for path in unseen.paths]
    entrants = {key: (peer, images[:PEER_IMAGES]) for key, peer in peers.items()}
    times, given_answers = race(
        {"Offramp": (lambda x: model.describe(next(model.answers([{0: x}]))), images), **entrants}
    )
    answers = class_numbers([each.label for each in given_answers["Offramp"]], model.classes)
    exits = np.array([each.exit for each in given_answers["Offramp"]])
    result: Result = {
        "changed": float(np.mean(answers != own)),
        "ms": times,
        "images": [len(given.paths), len(images)],
        "plan": [f"{stage.exit} ({stage.precision})" for stage in model.stages],
        "shares": [round(float(np.mean(exits == stage.stage)), 3) for stage in model.stages],
    }
    if use != "stock":
        labels = class_numbers(unseen.labels, given.classes)
        result["macro"] = [macro_accuracy(labels, each) for each in (answers, own)]
    shop.results.put(name, seed, result)
    return result


def _images(shop: Workshop, seed: int) -> tuple[Dataset, Dataset]:
    rest = shop.split(_HEAD, seed)[1]
    each = {name: min(_MOST_GIVEN, 2 * count // 3) for name, count in Counter(rest.labels).items()}
    given, others = split(rest, each, seed)
    return given, shuffled(split(others, _MOST_UNSEEN, seed)[0])


def _own_classifier(shop: Workshop, seed: int) -> Path:
    path = shop.work / f"own-{seed}" / "resnet50.onnx"
    if not path.exists():
        with shop.open(_HEAD, seed, "own") as (job, _):
            last = whole(Lane.native(job.backbones[0]), "global-average")
            averages = job.features.of(last, job.split.pictures)
            fitted = LogisticRegression(max_iter=1000).fit(averages, job.split.labels)
        head = fitted.coef_, fitted.intercept_
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(classifier(backbone_file("resnet50", shop.work), [head], None))
    return path


def _timms_answers(paths: Sequence[Path]) -> Integers:
    import timm
    import torch

    network = timm.create_model(_STOCK, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.inference_mode():
        tensors = (transform(Image.open(path).convert("RGB")) for path in paths)
        return np.array([int(network(tensor[None]).argmax()) for tensor in tensors])


def _summary(use: str, results: Sequence[Result]) -> list[str]:
    macros = np.mean([each.get("macro", [np.nan] * 2) for each in results], axis=0)
    changed = np.mean([each["changed"] for each in results])
    ratios = (
        np.mean([each["ms"][peer] / each["ms"]["Offramp"] for each in results])
        for peer in ("ORT FP32", "ORT INT8")
    )
    shares = ("-" if np.isnan(share) else f"{share:.2%}" for share in (changed, *macros))
    return [use, *shares, *(f"{ratio:.2f}×" for ratio in ratios)]


@click.command(help=__doc__)
@click.argument("uses", nargs=-1, type=click.Choice(USES))
@split_option
@workshop_options
def main(uses: tuple[str, ...], seeds: tuple[int, ...], work: Path, **data: str | None) -> None:
    shop = Workshop(work, data)
    rows = [_summary(use, [measure(shop, use, seed) for seed in seeds]) for use in uses or USES]
    print_table(["use", "changed", "macro", "the classifier's", "× ORT FP32", "× ORT INT8"], rows)


if __name__ == "__main__":
    main()
