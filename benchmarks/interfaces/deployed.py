"""The packed file and the server. Their own benchmarks also check answers and memory."""

from collections.abc import Iterator

import numpy as np

import offramp
from benchmarks.interfaces.commands import predicting, run_in_turn
from benchmarks.interfaces.fixtures import FOLDER_IMAGES, Fixtures
from benchmarks.peers import PEER_IMAGES, onnx_runtime, openvino_latency, race
from benchmarks.results import Result
from benchmarks.server import http_request, requests_a_second, serving
from offramp_export.packing import pack

_IMAGES, _CLIENTS, _SECONDS, _ROUNDS = 1000, 16, 4, 3


def packed(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    model = offramp.load(fixtures.model, "cpu")
    images = [model.recipe.read(path) for path in fixtures.test.paths[:_IMAGES]]
    file, classes = pack(fixtures.model, fixtures.work / "packed.onnx", "cpu"), len(model.classes)
    ours = onnx_runtime(file.read_bytes(), "Offramp") | {"the chain": model.predict}
    peers = onnx_runtime(fixtures.peer(classes).read_bytes(), "ORT FP32")
    peers["OpenVINO INT8"] = openvino_latency(fixtures.openvino_peer(classes))
    entrants = {name: (each, images) for name, each in ours.items()}
    times, _ = race(entrants | {name: (each, images[:PEER_IMAGES]) for name, each in peers.items()})
    yield "the packed file", {name: [each] for name, each in times.items()}


def server(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """Beside the command on a folder of the same files, start-up included."""
    folder = fixtures.caltech_folder()
    requests = [http_request(path.read_bytes()) for path in sorted(folder.iterdir())]
    served: list[float] = []
    command: list[float] = []
    with serving(str(fixtures.model), []) as running:
        for _ in range(_ROUNDS):
            served.append(1000 / requests_a_second(running, requests, _CLIENTS, _SECONDS))
            command += run_in_turn({"": predicting(fixtures.model, folder)}).values()
    yield (
        f"the server, {_CLIENTS} clients",
        {"Offramp": [np.median(served)], "the command": [np.median(command) / FOLDER_IMAGES]},
    )
