"""The frontier's peers: whole networks of every size, in three runtimes, with Offramp's head."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers import (
    Classify,
    Pixels,
    network_graph,
    onnx_runtime,
    openvino_latency,
    quantise_for_openvino,
)
from offramp.devices.choosing import choose_device
from offramp.progress import track
from offramp_calibrate.classifiers import LS_SVM
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import Floats, Integers
from offramp_calibrate.heads import PENALTIES, Trainer
from offramp_calibrate.samples import Picture
from offramp_export.backbones.sources import short_name
from offramp_export.lanes.exits import Lane, whole
from offramp_export.plan.job import Job

NETWORKS = {  # each backbone's label, and its sizes
    "mobilenetv3_small": ("MobileNetV3-small", [224]),
    "mobilenetv4": ("MobileNetV4-small", [160, 224]),
    "mobilenetv3": ("MobileNetV3-large", [224]),
    "efficientnet_lite0": ("EfficientNet-Lite0", [224]),
    "resnet50": ("ResNet-50", [224]),
    "dinov2": ("DINOv2-small", [112, 154, 224]),
}
_POOLING = "grid"  # which is what every export of Caltech-101 chooses for a convolutional network
_OPENVINO_IMAGES = 100


class Peer(NamedTuple):
    network: str
    runtime: str
    variants: Callable[[], dict[str, Classify]]  # of its settings; the fastest counts
    features: Callable[[Sequence[Picture]], Floats]

    @property
    def name(self) -> str:
        return f"{self.network}, {self.runtime}"


def whole_networks(job: Job, work: Path) -> Iterator[Peer]:
    for backbone in job.backbones:
        label, sides = NETWORKS[short_name(backbone.name)]
        for side in sides:
            name = label if side == min(backbone.size) else f"{label} at {side} px"
            yield from _peers(job, Lane(backbone, backbone.scaled(side)), name, work)


def _peers(job: Job, lane: Lane, name: str, work: Path) -> Iterator[Peer]:
    fp32, pixels = whole(lane, _POOLING), job.networks.pixels

    def in_onnx_runtime(precision: str) -> Peer:
        exit, runtime = fp32.in_precision(precision), f"ORT {precision.upper()}"

        def variants() -> dict[str, Classify]:
            graph = network_graph(job.networks, exit, len(job.task.classes))
            return onnx_runtime(graph, f"{name}, {runtime}")

        return Peer(name, runtime, variants, lambda pictures: job.features.of(exit, pictures))

    yield from map(in_onnx_runtime, ("fp32", "int8"))
    pictures = job.split.pictures[:: max(1, len(job.split.pictures) // _OPENVINO_IMAGES)]
    saved = quantise_for_openvino(
        network_graph(job.networks, fp32, len(job.task.classes)),
        [pixels[picture] for picture in pictures],
        work / f"{short_name(lane.backbone.name)}.{min(lane.size)}.xml",
        is_transformer=len(fp32.cut.shape) == 2,
    )
    yield Peer(
        name,
        "OpenVINO INT8",
        lambda: {f"{name}, OpenVINO INT8": openvino_latency(saved)},
        lambda pictures: _openvino_features(saved, [pixels[picture] for picture in pictures]),
    )


def _openvino_features(saved: Path, images: Sequence[Pixels]) -> Floats:
    import openvino

    threads = choose_device("cpu").threads
    compiled = openvino.Core().compile_model(saved, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})

    def features_of(part: int) -> list[Floats]:
        request = compiled.create_infer_request()
        return [request.infer([x[np.newaxis]])[1][0] for x in images[part::threads]]

    rows = np.empty((len(images), compiled.outputs[1].shape[1]), np.float32)
    with ThreadPoolExecutor(threads) as pool:
        for part, features in enumerate(
            track(pool.map(features_of, range(threads)), saved.name, threads)
        ):
            rows[part::threads] = features
    return rows


def accuracy_of(features: Floats, labels: Integers, train: Integers, test: Integers) -> float:
    """Macro, with the head that an export would fit: its penalty is chosen out of fold."""
    trainer = Trainer(labels[train], np.arange(len(train)), int(labels.max()) + 1)
    misfits = list(map(trainer.misfit, trainer.out_of_fold(features[train], LS_SVM, PENALTIES)))
    head = trainer.fit(features[train], LS_SVM, PENALTIES[int(np.argmin(misfits))])
    return macro_accuracy(labels[test], head.scores(features[test]).argmax(axis=1))
