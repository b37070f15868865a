"""The README's plot: accuracy against time for ResNet-50 on Caltech-101, beside its peers.

Here the peers have real heads, fitted as Offramp's are, and all answer the same test images.
"""

import shutil
import tempfile
from pathlib import Path

import click
import numpy as np
import onnx
from matplotlib.figure import Figure

import offramp
from benchmarks.cases import Workshop, workshop_options
from benchmarks.interfaces.fixtures import Fixtures
from benchmarks.peers import Classify, openvino_latency, quantise_for_openvino, race
from benchmarks.results import Result
from benchmarks.splits import shuffled, subset
from offramp.data.datasets import read_dataset
from offramp.format.folder import stage_path
from offramp.images.reading import read_image
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.recalibration import calibrate
from offramp_calibrate.samples import class_numbers

_ALPHAS = (0.01, 0.02, 0.04)
_IMAGES = 1500


def _labeller(folder: Path) -> Classify:
    model = offramp.load(folder, "cpu")
    return lambda image: model.classes.index(str(model.predict(image).label))


def measure(fixtures: Fixtures, scratch: Path) -> Result:
    whole, model = fixtures.whole_model("fp32"), offramp.load(fixtures.model, "cpu")
    train = shuffled(read_dataset(fixtures.model.with_suffix(".train.csv"), "fit"))
    graph = onnx.load(stage_path(whole, 1))
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    samples = [read_image(path, model.recipe.size) for path in train.paths[:100]]
    quantised = quantise_for_openvino(graph.SerializeToString(), samples, whole.with_suffix(".xml"))
    entrants = {
        "ONNX Runtime FP32": _labeller(whole),
        "ONNX Runtime INT8": _labeller(fixtures.whole_model("int8")),
        "OpenVINO INT8": openvino_latency(quantised),
    }
    for alpha in _ALPHAS:
        copy = shutil.copytree(fixtures.model, scratch / str(alpha))
        calibrate(copy, alpha)
        entrants[f"alpha {alpha}"] = _labeller(copy)

    test = subset(fixtures.test, _evenly_by_class(fixtures.test.labels))
    images = [read_image(path, model.recipe.size) for path in test.paths]
    times, answers = race({name: (each, images) for name, each in entrants.items()})
    labels = class_numbers(test.labels, model.classes)
    return {
        name: {"ms": times[name], "macro": macro_accuracy(labels, np.array(answers[name]))}
        for name in entrants
    }


def _evenly_by_class(labels: list[str]) -> list[int]:
    """Macro accuracy is steadiest on as many images of each class as there are."""
    turns = [labels[:row].count(label) for row, label in enumerate(labels)]
    return sorted(np.argsort(turns, kind="stable")[:_IMAGES].tolist())


def plot(points: Result) -> Figure:
    figure = Figure((7, 3), layout="constrained")
    axes = figure.subplots()
    ours = [name for name in points if name.startswith("alpha")]
    for names, style, colour, label in (
        (ours, "o-", "#0b6bcb", "Offramp"),
        ([name for name in points if name not in ours], "s", "#666666", "the whole network"),
    ):
        places = [(points[name]["ms"], 100 * points[name]["macro"]) for name in names]
        axes.plot(*zip(*places, strict=True), style, color=colour, label=label)
        for name, place in zip(names, places, strict=True):
            axes.annotate(name, place, (7, -3), textcoords="offset points", color=colour)
    axes.set(xlabel="ms an image (batch 1, CPU)", ylabel="macro accuracy, %")
    axes.margins(y=0.2)
    axes.set_xlim(0, 1.4 * max(point["ms"] for point in points.values()))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, title="ResNet-50 on Caltech-101", alignment="left")
    return figure


@click.command(help=__doc__)
@click.option("--out", type=Path, default=Path("build/frontier.png"))
@workshop_options
def main(out: Path, work: Path, **data: str | None) -> None:
    shop = Workshop(work, data)
    with tempfile.TemporaryDirectory() as scratch:
        points = measure(Fixtures(shop), Path(scratch))
    shop.results.put("frontier", 0, points)
    out.parent.mkdir(parents=True, exist_ok=True)
    plot(points).savefig(out, dpi=130)


if __name__ == "__main__":
    main()
