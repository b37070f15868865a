"""The README's plot: accuracy against time on Caltech-101, beside whole networks of every size.

All have heads of one kind, answer the same test images, and take turns in one run. A peer's
accuracy is kept in the work folder, so a run that was stopped goes on where it was.
"""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure

import offramp
from benchmarks import headline
from benchmarks.cases import Case, Workshop, split_option, workshop_options
from benchmarks.peers import PEER_IMAGES, race
from benchmarks.results import Result
from benchmarks.splits import shuffled
from benchmarks.whole_networks import NETWORKS, Peer, accuracy_of, whole_networks
from offramp.data.datasets import Dataset
from offramp.images.reading import read_image
from offramp.terminal import print_table
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.samples import class_numbers
from offramp_export.backbones.preprocessing import USUAL_FRAMING
from offramp_export.plan.job import Job

_MODELS = {"default": "the default set", "pair": "MobileNetV4-small + ResNet-50"}
_PEERS = Case("caltech", 30, "+".join(NETWORKS), tested=15)
_LOWEST_SHOWN = 0.85
_MARKERS = {"ORT FP32": "s", "ORT INT8": "o", "OpenVINO INT8": "^"}


def measure(shop: Workshop, seeds: Sequence[int]) -> Result:
    """Each entrant's mean milliseconds and macro accuracy over the splits."""
    for name, seed in ((name, seed) for name in _MODELS for seed in seeds):
        if not (shop.work / f"{name}-{seed}").exists():
            headline.measure(shop, name, headline.CASES[name], seed)
    splits = {seed: shop.split(_PEERS, seed) for seed in seeds}
    with shop.open(_PEERS, seeds[0], "frontier") as (job, _):
        peers = list(whole_networks(job, shop.work))
        points = {x.name: {"macro": _accuracy(shop, job, x, splits)} for x in peers}
        variants = {name: each for peer in peers for name, each in peer.variants().items()}

    tests = {seed: shuffled(test) for seed, (_, test) in splits.items()}
    images = {
        seed: [read_image(x, (224, 224), USUAL_FRAMING) for x in test.paths]
        for seed, test in tests.items()
    }
    entrants = {name: (each, images[seeds[0]][:PEER_IMAGES]) for name, each in variants.items()}
    models = {f"{name}-{seed}": seed for name in _MODELS for seed in seeds}
    entrants |= {x: (offramp.load(shop.work / x, "cpu").predict, images[models[x]]) for x in models}
    times, answers = race(entrants)

    for peer in peers:
        points[peer.name]["ms"] = times[peer.name]
    for name, label in _MODELS.items():
        macros = [_macro(tests[seed], answers[f"{name}-{seed}"]) for seed in seeds]
        milliseconds = np.mean([times[f"{name}-{seed}"] for seed in seeds])
        points[f"{label}, Offramp"] = {"macro": float(np.mean(macros)), "ms": float(milliseconds)}
    return points


def _accuracy(
    shop: Workshop, job: Job, peer: Peer, splits: dict[int, tuple[Dataset, Dataset]]
) -> float:
    key = f"peer {peer.name}"
    if missing := [seed for seed in splits if not shop.results.get(key, seed)]:
        parts = {x: [job.networks.pixels.read(each) for each in splits[x]] for x in missing}
        pictures = {each.hash: each for pair in parts.values() for part in pair for each in part}
        rows = {digest: row for row, digest in enumerate(pictures)}
        labels = class_numbers([each.label for each in pictures.values()], job.task.classes)
        features = peer.features(list(pictures.values()))
        for seed, pair in parts.items():
            train, test = (np.array([rows[each.hash] for each in part]) for part in pair)
            shop.results.put(key, seed, {"macro": accuracy_of(features, labels, train, test)})
    return float(np.mean([(shop.results.get(key, seed) or {})["macro"] for seed in splits]))


def _macro(test: Dataset, predictions: Sequence[offramp.Prediction]) -> float:
    given = class_numbers([each.label for each in predictions], test.classes)
    return macro_accuracy(class_numbers(test.labels, test.classes), given)


def plot(points: Result) -> Figure:
    figure = Figure((9, 4.4), layout="constrained")
    axes = figure.subplots()
    colours: dict[str, str] = {}
    for name, point in points.items():
        network, _, runtime = name.rpartition(", ")
        place = point["ms"], 100 * point["macro"]
        if runtime == "Offramp":
            axes.plot(*place, "*", color="black", markersize=15)
            above = network == _MODELS["default"]
            style: Result = {"textcoords": "offset points", "ha": "center", "weight": "bold"}
            axes.annotate(f"Offramp: {network}", place, (0, 12 if above else -18), size=8, **style)
            continue
        if point["macro"] < _LOWEST_SHOWN:  # INT8 has ruined it, and the table says so
            continue
        is_new = network not in colours
        colour = colours.setdefault(network, f"C{len(colours)}")
        axes.plot(*place, _MARKERS[runtime], color=colour)
        if is_new:
            axes.plot([], [], color=colour, linewidth=6, label=network)
    for runtime, marker in _MARKERS.items():
        axes.plot([], [], marker, color="grey", label=runtime)
    axes.set(xscale="log", xlabel="ms an image (batch 1, two CPU cores)")
    axes.set(ylabel="macro accuracy on Caltech-101, %")
    axes.set_xticks(ticks := [0.3, 0.5, 1, 2, 5, 10, 20, 40], list(map(str, ticks)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(
        loc="outside right center", frameon=False, title="whole networks", alignment="left"
    )
    return figure


@click.command(help=__doc__)
@click.option("--out", type=Path, default=Path("build/frontier.png"))
@split_option
@workshop_options
def main(out: Path, seeds: tuple[int, ...], work: Path, **data: str | None) -> None:
    shop = Workshop(work, data)
    points = measure(shop, seeds)
    shop.results.put("frontier", 0, points)
    rows = [[name, f"{x['macro']:.2%}", f"{x['ms']:.2f}"] for name, x in points.items()]
    print_table(["", "macro accuracy", "ms"], rows)
    out.parent.mkdir(parents=True, exist_ok=True)
    plot(points).savefig(out, dpi=120)


if __name__ == "__main__":
    main()
