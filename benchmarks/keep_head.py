"""--keep-head with no labels: the answers that change, and the speed, for two ResNet-50s.

Thirty images a class train the softmax head that a user would bring. The others are shuffled: half
are the unlabelled production images, and half stay unseen.
"""

import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np
import onnx_ir as ir
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression

import offramp
from benchmarks.backbones import PRESETS, backbone_file
from benchmarks.cases import Workshop, workshop_options
from benchmarks.headline import CASES
from benchmarks.peers import PEER_IMAGES, Pixels, onnx_runtime, race
from benchmarks.splits import shuffled
from offramp.devices.choosing import choose_device
from offramp.devices.executors import IMAGE
from offramp.devices.sessions import open_session
from offramp.format.metadata import Recipe
from offramp.images.reading import read_image
from offramp.progress import track
from offramp_calibrate.evidence import Floats, Integers
from offramp_export import export
from offramp_export.graph.building import Builder, input_value, typed
from offramp_export.graph.walking import name_of, serialised
from offramp_export.lanes.exits import Lane, whole
from offramp_export.lanes.linear import affine
from offramp_export.plan.job import Job

Dense = tuple[Floats, Floats]


def classifier(backbone: Path, heads: Sequence[Dense], recipe: Recipe | None) -> bytes:
    """The backbone with softmax heads. Given a recipe, it takes pixels."""
    source = ir.load(backbone)
    graph = Builder(source)
    inputs = graph.source_inputs
    if recipe:
        inputs = [input_value(IMAGE, np.uint8, [1, *recipe.size, 3])]
        centred = graph.op("Sub", graph.cast(inputs[0], np.float32), graph.constant(recipe.mean))
        scaled = graph.op("Div", centred, graph.constant(recipe.std))
        graph.replace(name_of(source.graph.inputs[0]), scaled)
    last = graph[name_of(source.graph.outputs[0])]
    average = graph.op("ReduceMean", last, graph.integers(1, 2), keepdims=0)
    outputs = (graph.op("Softmax", affine(graph, average, *head)) for head in heads)
    model = graph.model(inputs, [typed(x, np.float32, ["batch", "classes"]) for x in outputs])
    model.metadata_props.update(source.metadata_props)
    return serialised(model)


def trained_head(job: Job) -> Dense:
    averages = job.features.of(
        whole(Lane.native(job.backbones[0]), "global-average"), job.split.pictures
    )
    fitted = LogisticRegression(max_iter=1000).fit(averages, job.split.labels)
    return fitted.coef_, fitted.intercept_


def stock_head() -> Dense:
    weights = load_file(
        hf_hub_download(PRESETS["resnet50"].removeprefix("hf://"), "model.safetensors")
    )
    return weights["fc.weight"], weights["fc.bias"]


def own_answers(graph: bytes, images: Sequence[Pixels]) -> Integers:
    """Heads × images."""
    session = open_session(graph, choose_device("cpu", threads=1))

    def answers(image: Pixels) -> list[int]:
        return [output.argmax() for output in session.run(None, {IMAGE: image[np.newaxis]})]

    with ThreadPoolExecutor(choose_device("cpu").threads) as pool:
        return np.transpose(list(track(pool.map(answers, images), "Classifying", len(images))))


def measure(shop: Workshop) -> None:
    work, backbone = shop.work, backbone_file("resnet50", shop.work)
    with shop.open(CASES["resnet50"], 0, "resnet50") as (job, rest):
        heads, recipe = (
            {"own": trained_head(job), "stock": stock_head()},
            job.networks.recipes[job.backbones[0]],
        )
    paths = shuffled(rest).paths
    production, unseen = paths[::2], [read_image(path, recipe.size) for path in paths[1::2]]
    truths = own_answers(classifier(backbone, list(heads.values()), recipe), unseen)
    for (name, head), truth in zip(heads.items(), truths, strict=True):
        file, folder = work / f"resnet50-{name}.onnx", work / f"keep-head-{name}"
        file.write_bytes(classifier(backbone, [head], None))
        with tempfile.TemporaryDirectory() as links:
            for number, path in enumerate(production):
                Path(links, f"{number}{path.suffix}").symlink_to(path.absolute())
            stages = export(file, None, folder, keep_head=True, unlabelled=links, device="cpu")
        peers = onnx_runtime(classifier(backbone, [head], recipe), "ORT FP32")
        entrants = {key: (peer, unseen[:PEER_IMAGES]) for key, peer in peers.items()}
        times, answers = race(
            {"Offramp": (offramp.load(folder, "cpu").predict, unseen), **entrants}
        )
        given, exits = np.array([(int(p.label), p.exit) for p in answers["Offramp"]]).T
        result = {
            "changed": float(np.mean(given != truth)),
            "speed_up": times["ORT FP32"] / times["Offramp"],
            "ms": times,
            "unlabelled": len(production),
            "unseen": len(unseen),
            "plan": [f"{stage.exit} ({stage.precision})" for stage in stages],
            "shares": [round(float(np.mean(exits == stage.stage)), 3) for stage in stages],
        }
        shop.results.put(folder.name, 0, result)


@click.command(help=__doc__)
@workshop_options
def main(work: Path, **data: str | None) -> None:
    measure(Workshop(work, data))


if __name__ == "__main__":
    main()
