"""Accuracy and batch-1 speed of exported models, beside a whole network, on the CPU.

    python -m benchmarks.headline --caltech FOLDER --terriers FOLDER [CASE...]

Each split prints one JSON line, and the end a table of the means.
"""

from pathlib import Path

import click
import numpy as np

import offramp
from benchmarks.backbones import DEFAULT_SET, INCEPTION
from benchmarks.cases import Case, Workshop, split_option, workshop_options
from benchmarks.demo import TRAINING_SHARE
from benchmarks.held_out import reference_answers
from benchmarks.peers import PEER_IMAGES, Classify, network_graph, onnx_runtime, race
from benchmarks.results import Result
from benchmarks.splits import shuffled
from offramp.data.datasets import Dataset
from offramp.terminal import print_table
from offramp_calibrate.evaluation import calibration_error, macro_accuracy
from offramp_calibrate.publishing import publishing
from offramp_calibrate.samples import class_numbers
from offramp_export.backbones.sources import short_name
from offramp_export.lanes.exits import Lane, whole
from offramp_export.options import Options
from offramp_export.pipeline import make_plan
from offramp_export.plan.job import Job
from offramp_export.write.folder import write_model

BY_HAND = "stack2_block0_out@96,stack2_block3_out@96,stack3_block0_out@96,stack3_block1_out@160"
CASES = {
    "default": Case("caltech", 30, DEFAULT_SET),
    "pair": Case("caltech", 30, "mobilenetv4+resnet50"),
    "default-terriers": Case("terriers", 60, DEFAULT_SET),
    "default-cells": Case("cells", TRAINING_SHARE, DEFAULT_SET),
    "resnet50": Case("caltech", 30, "resnet50"),
    "resnet50-by-hand": Case("caltech", 30, "resnet50", BY_HAND),
    "inception": Case("caltech", 30, INCEPTION),
    "terriers": Case("terriers", 60, "resnet50"),
    "efficientnet": Case("caltech", 30, "efficientnet_b0"),
}


def measure(
    shop: Workshop, name: str, case: Case, seed: int, alpha: float = Options.alpha,
    beside: Path | None = None,
) -> Result:  # fmt: skip
    """Export, and race the model. `beside` is another model of the same split, to race too."""
    name += "" if alpha == Options.alpha else f"-alpha{alpha:g}"
    folder, result = shop.work / f"{name}-{seed}", {}
    with shop.open(case, seed, name, alpha=alpha) as (job, test):
        plan = make_plan(job)
        with publishing(folder) as draft:
            write_model(draft, plan)
        if case.data != "caltech":  # there, a pass of the reference would take minutes
            pictures = job.networks.pixels.read(test)
            labels = class_numbers([picture.label for picture in pictures], job.task.classes)
            result["reference"] = macro_accuracy(labels, reference_answers(plan, pictures))
        peers = whole_network(job)
    models = {"Offramp": folder} | ({"beside": beside} if beside else {})
    result |= _race(
        {x: offramp.load(path, "cpu") for x, path in models.items()}, peers, shuffled(test)
    )
    shop.results.put(name, seed, result)
    return result


def whole_network(job: Job) -> dict[str, Classify]:
    """The one backbone or, of several, ResNet-50."""
    named = (each for each in job.backbones if short_name(each.name) == "resnet50")
    last = whole(Lane.native(next(named, job.backbones[-1])), "global-average")
    fp32, int8 = (
        network_graph(job.networks, last.in_precision(each), len(job.task.classes))
        for each in ("fp32", "int8")
    )
    return onnx_runtime(fp32, "ORT FP32") | onnx_runtime(int8, "ORT INT8")


def _race(models: dict[str, offramp.Model], peers: dict[str, Classify], test: Dataset) -> Result:
    model = models["Offramp"]
    images = [model.recipe.read(path) for path in test.paths]
    labels = class_numbers(test.labels, model.classes)
    entrants = {name: (peer, images[:PEER_IMAGES]) for name, peer in peers.items()}
    times, answers = race({**{x: (each.predict, images) for x, each in models.items()}, **entrants})

    given = {x: class_numbers([each.label for each in answers[x]], model.classes) for x in models}
    probabilities, exits = np.array([(x.probability, x.exit) for x in answers["Offramp"]]).T
    return {
        "macro": macro_accuracy(labels, given["Offramp"]),
        "accuracy": float(np.mean(given["Offramp"] == labels)),
        "calibration_error": calibration_error(probabilities, given["Offramp"] == labels),
        "plan": [f"{stage.exit} ({stage.precision}, {stage.pooling})" for stage in model.stages],
        "shares": [round(float(np.mean(exits == stage.stage)), 3) for stage in model.stages],
        "ms": times,
    } | ({"beside": macro_accuracy(labels, given["beside"])} if "beside" in given else {})


def _summary(name: str, results: list[Result]) -> list[str]:
    def speed_up(peer: str) -> str:
        ratios = [
            each["ms"][peer] / each["ms"]["Offramp"] for each in results if peer in each["ms"]
        ]
        return f"{np.mean(ratios):.1f}×" if ratios else "-"

    def accuracy(key: str) -> str:
        return f"{np.mean([each[key] for each in results]):.2%}" if key in results[0] else "-"

    milliseconds = f"{np.mean([each['ms']['Offramp'] for each in results]):.2f}"
    ours = [name, accuracy("macro"), accuracy("reference"), milliseconds]
    return [
        *ours,
        speed_up("ORT FP32"),
        speed_up("ORT INT8"),
        accuracy("beside"),
        speed_up("beside"),
    ]


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--alpha", default=Options.alpha)
@click.option("--beside", metavar="MODEL", help="Race MODEL-0, MODEL-1, … too, one for each split.")
@split_option
@workshop_options
def main(
    cases: tuple[str, ...], alpha: float, beside: str | None, seeds: tuple[int, ...], work: Path,
    **data: str | None,
) -> None:  # fmt: skip
    shop, rows = Workshop(work, data), []
    for name in cases or [name for name, case in CASES.items() if data.get(case.data, True)]:
        others = [Path(f"{beside}-{seed}") if beside else None for seed in seeds]
        results = (
            measure(shop, name, CASES[name], x, alpha, y)
            for x, y in zip(seeds, others, strict=True)
        )
        rows.append(_summary(name, list(results)))
    against = ["× ORT FP32", "× ORT INT8", "beside", "× beside"]
    print_table(["case", "macro accuracy", "reference", "ms", *against], rows)


if __name__ == "__main__":
    main()
