"""The Python interface: `predict` and `predict_many`."""

import time
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

import offramp
from benchmarks.interfaces.fixtures import Fixtures
from benchmarks.peers import PEER_IMAGES, Pixels, onnx_runtime, openvino_latency, race, race_laps
from benchmarks.results import Result
from offramp.devices.choosing import choose_device
from offramp.images.reading import read_image
from offramp_export.backbones.preprocessing import USUAL_FRAMING

_IMAGES = 600


def _pixels(paths: Sequence[Path], count: int = _IMAGES) -> list[Pixels]:
    return [read_image(path, (224, 224), USUAL_FRAMING) for path in paths[:count]]


def predict(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """Milliseconds as mean, median and 99th percentile."""
    every, caltech = choose_device("cpu").threads, _pixels(fixtures.test.paths)
    for folder, images, threads in (
        (fixtures.model, caltech, every),
        (fixtures.model, caltech, 1),
        (fixtures.cells_model, _pixels(fixtures.cells[1].paths), every),
    ):
        model = offramp.load(folder, "cpu", threads)
        count = len(model.classes)
        peers = {
            **onnx_runtime(fixtures.peer(count).read_bytes(), "ORT FP32", threads),
            **onnx_runtime(fixtures.peer(count, "int8").read_bytes(), "ORT INT8", threads),
            "OpenVINO INT8": openvino_latency(fixtures.openvino_peer(count), threads),
        }
        entrants = {name: (peer, images[:PEER_IMAGES]) for name, peer in peers.items()}
        laps, _ = race_laps({"Offramp": (model.predict, images), **entrants})
        times = {name: [np.mean(x), *np.quantile(x, [0.5, 0.99])] for name, x in laps.items()}
        yield f"predict, {count} classes, {threads} threads", times


def predict_many(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """Milliseconds an image, from decoded arrays."""
    import openvino

    model, images = offramp.load(fixtures.model, "cpu"), _pixels(fixtures.test.paths, 2 * _IMAGES)
    peer = fixtures.openvino_peer(len(model.classes))
    compiled = openvino.Core().compile_model(peer, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    queue = openvino.AsyncInferQueue(compiled)

    def through_openvino(stream: Any) -> None:
        for image in stream:
            queue.start_async([image[np.newaxis]])
        queue.wait_all()

    ours, theirs = 200, 40
    entrants: Any = {
        "Offramp": (lambda stream: list(model.predict_many(stream)), list(batched(images, ours))),
        "OpenVINO INT8": (through_openvino, list(batched(images, theirs))[:6]),
    }
    times, _ = race(entrants)
    yield (
        "predict_many",
        {
            "Offramp": [times["Offramp"] / ours],
            "OpenVINO INT8": [times["OpenVINO INT8"] / theirs],
        },
    )


def limits(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """An image that takes every stage, and what `predict` adds to ONNX Runtime's own time."""
    model, images = offramp.load(fixtures.model, "cpu"), _pixels(fixtures.test.paths)
    inside = 0.0

    def clocked(run: Any) -> Any:
        def timed_run(*arguments: Any) -> Any:
            nonlocal inside
            start = time.perf_counter()
            outputs = run(*arguments)
            inside += time.perf_counter() - start
            return outputs

        return timed_run

    # Every stage is made to run, since it may be that no test image reaches the last.
    peers = onnx_runtime(fixtures.peer(len(model.classes)).read_bytes(), "ORT FP32")
    entrants = {"Offramp": lambda image: list(model.every_stage([image])), **peers}
    times, _ = race({name: (each, images[:PEER_IMAGES]) for name, each in entrants.items()})
    yield "an image that takes every stage", {name: [each] for name, each in times.items()}

    executor: Any = model._executor
    for session in executor._sessions:
        session.run = clocked(session.run)
    laps, _ = race_laps({"Offramp": (model.predict, images)}, rounds=1, warm_up=False)
    times = {
        "Offramp": float(np.mean(laps["Offramp"])),
        "its runs alone": 1000 * inside / len(images),
    }
    yield "predict, against its time in ONNX Runtime", {name: [x] for name, x in times.items()}
