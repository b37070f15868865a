"""Accuracy and batch-1 speed of exported models, beside their peers, on the CPU.

    python -m benchmarks.headline --caltech FOLDER --terriers FOLDER [CASE...]

Each split prints one JSON line, and the end a table of the means.
"""

from pathlib import Path

import click
import numpy as np

import offramp
from benchmarks.backbones import INCEPTION
from benchmarks.cases import Case, Workshop, split_option, workshop_options
from benchmarks.held_out import reference_answers
from benchmarks.peers import (
    PEER_IMAGES,
    network_graph,
    onnx_runtime,
    openvino_latency,
    quantise_for_openvino,
    race,
)
from benchmarks.results import Result
from benchmarks.splits import shuffled
from offramp.data.datasets import Dataset
from offramp.images.reading import read_image
from offramp.terminal import print_table
from offramp_calibrate.evaluation import calibration_error, macro_accuracy
from offramp_calibrate.publishing import publishing
from offramp_calibrate.samples import class_numbers
from offramp_export.lanes.exits import Lane, whole
from offramp_export.pipeline import make_plan
from offramp_export.plan.fitting import FittedPlan
from offramp_export.write.folder import write_model

BY_HAND = "stack2_block0_out@96,stack2_block3_out@96,stack3_block0_out@96,stack3_block1_out@160"
CASES = {
    "resnet50-by-hand": Case("caltech", 30, "resnet50", BY_HAND),
    "resnet50": Case("caltech", 30, "resnet50"),
    "inception": Case("caltech", 30, INCEPTION),
    "terriers": Case("terriers", 60, "resnet50"),
    "efficientnet": Case("caltech", 30, "efficientnet_b0"),
    "mobilenet": Case("caltech", 30, "mobilenetv3", "last"),
}
_WITH_REFERENCE = ("terriers", "efficientnet")  # it costs a pass of the FP32 network over the test


def measure(shop: Workshop, name: str, case: Case, seed: int) -> Result:
    """Export with the defaults, and race the model."""
    folder = shop.work / f"{name}-{seed}"
    with shop.open(case, seed, name) as (job, test):
        plan = make_plan(job)
        with publishing(folder) as draft:
            write_model(draft, plan)
        quantised = (
            shop.work / f"{case.backbone}.{job.networks.pixels.size[0]}.{len(job.task.classes)}.xml"
        )
        result = _race(plan, offramp.load(folder, "cpu"), shuffled(test), quantised)
        if name in _WITH_REFERENCE:
            pictures = job.networks.pixels.read(test)
            labels = class_numbers([picture.label for picture in pictures], job.task.classes)
            result["reference"] = macro_accuracy(labels, reference_answers(plan, pictures))
    shop.results.put(name, seed, result)
    return result


def _race(plan: FittedPlan, model: offramp.Model, test: Dataset, quantised: Path) -> Result:
    job, count = plan.job, len(model.classes)
    images = [read_image(path, model.recipe.size) for path in test.paths]
    labels = class_numbers(test.labels, model.classes)

    last = whole(Lane.native(plan.choice.reference.backbone), "global-average")
    fp32, int8 = (
        network_graph(job.networks, last.in_precision(x), count) for x in ("fp32", "int8")
    )
    samples = [job.networks.pixels[x] for x in job.split.pictures[:: len(job.split.pictures) // 8]]
    peers = {
        **onnx_runtime(fp32, "ORT FP32"),
        **onnx_runtime(int8, "ORT INT8"),
        "OpenVINO INT8": openvino_latency(quantise_for_openvino(fp32, samples, quantised)),
    }
    entrants = {name: (peer, images[:PEER_IMAGES]) for name, peer in peers.items()}
    times, answers = race({"Offramp": (model.predict, images), **entrants})

    predictions = answers["Offramp"]
    answered = class_numbers([prediction.label for prediction in predictions], model.classes)
    probabilities = np.array([prediction.probability for prediction in predictions])
    exits = np.array([prediction.exit for prediction in predictions])
    return {
        "macro": macro_accuracy(labels, answered),
        "calibration_error": calibration_error(probabilities, answered == labels),
        "plan": [str(exit) for exit in plan.exits],
        "shares": [round(float(np.mean(exits == stage.stage)), 3) for stage in model.stages],
        "ms": times,
    }


def _summary(name: str, results: list[Result]) -> list[str]:
    def speed_up(*peers: str) -> str:
        ratios = [min(r["ms"][peer] for peer in peers) / r["ms"]["Offramp"] for r in results]
        return f"{np.mean(ratios):.1f}×"

    def accuracy(key: str) -> str:
        return f"{np.mean([r[key] for r in results]):.2%}" if key in results[0] else "-"

    milliseconds = f"{np.mean([r['ms']['Offramp'] for r in results]):.2f}"
    ratios = [speed_up("ORT FP32"), speed_up("ORT INT8", "OpenVINO INT8")]
    return [name, accuracy("macro"), accuracy("reference"), milliseconds, *ratios]


@click.command()
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@split_option
@workshop_options
def main(cases: tuple[str, ...], seeds: tuple[int, ...], work: Path, **data: str | None) -> None:
    shop = Workshop(work, data)
    rows = [
        _summary(name, [measure(shop, name, CASES[name], seed) for seed in seeds])
        for name in cases or [name for name, case in CASES.items() if data[case.data]]
    ]
    against = ["vs ORT FP32", "vs fastest INT8"]
    print_table(["case", "macro accuracy", "reference", "ms", *against], rows)


if __name__ == "__main__":
    main()
