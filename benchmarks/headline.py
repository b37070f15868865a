"""Accuracy and batch-1 speed of exported models, beside their peers, on the CPU.

    python -m benchmarks.headline --caltech FOLDER --terriers FOLDER [CASE...]

Each split prints one JSON line, and the end a table of the means.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import offramp
from benchmarks.backbones import INCEPTION, backbone_file, preprocess_of
from benchmarks.held_out import reference_answers
from benchmarks.peers import network_graph, onnx_runtime, openvino_int8, race
from benchmarks.splits import splits, write_list
from offramp.datasets import Dataset, read_dataset
from offramp.images import read_image
from offramp.terminal import print_table
from offramp_calibrate.evaluation import calibration_error, macro_accuracy
from offramp_calibrate.evidence import route
from offramp_calibrate.publishing import publishing
from offramp_calibrate.samples import class_numbers, pixels_of, read_pictures
from offramp_calibrate.settings import find_thresholds
from offramp_export.assembly import write_model
from offramp_export.backbones import load_backbone
from offramp_export.exits import Exit
from offramp_export.jobs import Choice, Job
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.preprocessing import make_recipe
from offramp_export.selection import choose_fastest


class Case(NamedTuple):
    data: str
    each: int  # training images a class
    backbone: str
    exits: str | None = None
    tests_reference: bool = False  # it costs a pass of the FP32 network over the test images


BY_HAND = "stack2_block0_out@96,stack2_block3_out@96,stack3_block0_out@96,stack3_block1_out@160"
CASES = {
    "resnet50-by-hand": Case("caltech", 30, "resnet50", BY_HAND),
    "resnet50": Case("caltech", 30, "resnet50"),
    "inception": Case("caltech", 30, INCEPTION),
    "terriers": Case("terriers", 60, "resnet50", tests_reference=True),
    "efficientnet": Case("caltech", 30, "efficientnet_b0", tests_reference=True),
    "mobilenet": Case("caltech", 30, "mobilenetv3", "last"),
}
_ROUNDS, _PEER_IMAGES = 6, 24  # a whole network takes as long on one image as on another


def measure(name: str, dataset: Dataset, seeds: list[int], work: Path) -> Iterator[dict[str, Any]]:
    case = CASES[name]
    backbone = backbone_file(case.backbone, work)
    options = Options(exits=case.exits, preprocess=preprocess_of(case.backbone), device="cpu")
    recipe = make_recipe(load_backbone(backbone), options.preprocess)
    for seed, (train, test) in enumerate(splits(dataset, case.each, max(seeds) + 1, recipe)):
        if seed not in seeds:
            continue
        folder = work / f"{name}-{seed}"
        write_list(test, folder.with_suffix(".test.csv"))
        with open_job(
            backbone, write_list(train, folder.with_suffix(".train.csv")), options
        ) as job:
            choice = choose_fastest(job)
            with publishing(folder) as draft:
                write_model(draft, job, choice)
            result = _race(job, choice, offramp.load(folder, "cpu"), test, backbone)
            if case.tests_reference:
                pictures = read_pictures(test, None, recipe, job.device)
                labels = class_numbers([picture.label for picture in pictures], job.classes)
                result["reference"] = macro_accuracy(
                    labels, reference_answers(job, choice, pictures)
                )
        yield {"case": name, "split": seed, **result}


def _race(
    job: Job, choice: Choice, model: offramp.Model, test: Dataset, backbone: Path
) -> dict[str, Any]:
    extractor, count = job.extractor, len(job.classes)
    order = np.random.default_rng(0).permutation(len(test.paths))
    images = [read_image(test.paths[row], model.recipe.size) for row in order]
    labels = class_numbers([test.labels[row] for row in order], job.classes)

    last, size = extractor.backbone.cuts[-1], extractor.backbone.size
    whole, single = (
        network_graph(extractor, Exit(last, size), count),
        _equal_single_exit(job, choice),
    )
    samples = list(pixels_of(job.pictures[:: len(job.pictures) // 8], model.recipe, job.device))
    peers = {
        **onnx_runtime(whole, "ORT FP32"),
        **onnx_runtime(network_graph(extractor, Exit(last, size, "int8"), count), "ORT INT8"),
        **onnx_runtime(network_graph(extractor, single, count), "single exit"),
        "OpenVINO INT8": openvino_int8(whole, samples, backbone.with_suffix(f".{count}.xml")),
    }
    entrants = {name: (peer, images[:_PEER_IMAGES]) for name, peer in peers.items()}
    times, answers = race({"Offramp": (model.predict, images), **entrants}, _ROUNDS)

    predictions: list[Any] = answers["Offramp"]
    answered = class_numbers([prediction.label for prediction in predictions], job.classes)
    probabilities = np.array([prediction.probability for prediction in predictions])
    exits = np.array([prediction.exit for prediction in predictions])
    return {
        "macro": macro_accuracy(labels, answered),
        "calibration_error": calibration_error(probabilities, answered == labels),
        "plan": [str(exit) for exit in choice.exits],
        "shares": [round(float(np.mean(exits == stage.stage)), 3) for stage in model.stages],
        "single_exit": str(single),
        "ms": times,
    }


def _equal_single_exit(job: Job, choice: Choice) -> Exit:
    """The cheapest exit that is as accurate as the cascade, out of fold; or else the reference."""
    evidence = choice.evidence
    thresholds = find_thresholds(evidence, job.options.parts.rule, job.options.alpha)
    accuracy = macro_accuracy(evidence.labels, route(evidence.exits, thresholds)[1])
    equals = {exit: cost for exit, (own, cost) in choice.screened.items() if own >= accuracy}
    return min(equals, key=lambda exit: sum(equals[exit]), default=choice.reference)


def _summary(name: str, results: list[dict[str, Any]]) -> list[str]:
    def speed_up(*peers: str) -> str:
        ratios = [min(r["ms"][peer] for peer in peers) / r["ms"]["Offramp"] for r in results]
        return f"{np.mean(ratios):.1f}×"

    def accuracy(key: str) -> str:
        return f"{np.mean([r[key] for r in results]):.2%}" if key in results[0] else "-"

    milliseconds = f"{np.mean([r['ms']['Offramp'] for r in results]):.2f}"
    ratios = [speed_up("ORT FP32"), speed_up("ORT INT8", "OpenVINO INT8"), speed_up("single exit")]
    return [name, accuracy("macro"), accuracy("reference"), milliseconds, *ratios]


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--caltech", type=click.Path(exists=True), help="Caltech-101's class folders.")
@click.option("--terriers", type=click.Path(exists=True), help="Stanford Dogs' terrier folders.")
@click.option("--split", "seeds", multiple=True, type=int, default=(0, 1, 2))
@click.option("--work", type=Path, default=Path("build/benchmarks"), help="For models and lists.")
def main(cases: tuple[str, ...], seeds: tuple[int, ...], work: Path, **data: str | None) -> None:
    rows = []
    for name in cases or [name for name, case in CASES.items() if data[case.data]]:
        folder = data[CASES[name].data]
        if folder is None:
            raise click.UsageError(f"The case {name} needs --{CASES[name].data}.")
        results = []
        for result in measure(name, read_dataset(folder, "fit"), list(seeds), work):
            print(json.dumps(result), flush=True)
            results.append(result)
        rows.append(_summary(name, results))
    against = ["vs ORT FP32", "vs fastest INT8", "vs single exit"]
    print_table(["case", "macro accuracy", "reference", "ms", *against], rows)


if __name__ == "__main__":
    main()
