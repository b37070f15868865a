"""The packed file and the server. Their own benchmarks also check answers and memory."""

from collections.abc import Iterator

import numpy as np

import offramp
from benchmarks.interfaces.fixtures import Fixtures
from benchmarks.peers import PEER_IMAGES, onnx_runtime, openvino_latency, race
from benchmarks.results import Result
from benchmarks.server import compare_speed, http_request, serving
from offramp.images.reading import read_image
from offramp_export.packing import pack

_IMAGES, _CLIENTS, _SECONDS = 400, 16, 2.5


def packed(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    images = [read_image(path, (224, 224)) for path in fixtures.test.paths[:_IMAGES]]
    file = pack(fixtures.model, fixtures.work / "packed.onnx", "cpu")
    classes = len(offramp.load(fixtures.model, "cpu").classes)
    ours = onnx_runtime(file.read_bytes(), "Offramp")
    peers = onnx_runtime(fixtures.peer(classes).read_bytes(), "ORT FP32")
    peers["OpenVINO INT8"] = openvino_latency(fixtures.openvino_peer(classes))
    entrants = {name: (each, images) for name, each in ours.items()}
    times, _ = race(entrants | {name: (each, images[:PEER_IMAGES]) for name, each in peers.items()})
    yield "the packed file", {name: [each] for name, each in times.items()}


def server(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """The peers are the same server with the whole network."""
    requests = [http_request(path.read_bytes()) for path in fixtures.test.paths[:_IMAGES]]
    with (
        serving(str(fixtures.model), []) as ours,
        serving(str(fixtures.whole_model("fp32")), []) as fp32,
        serving(str(fixtures.whole_model("int8")), []) as int8,
    ):
        servers = {"Offramp": ours, "ORT FP32": fp32, "ORT INT8": int8}
        rates = compare_speed(servers, requests, 10**6, _CLIENTS, _SECONDS)
    yield (
        f"the server, {_CLIENTS} clients",
        {name: [1000 / np.median(x)] for name, x in rates.items()},
    )
