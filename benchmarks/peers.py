"""What a user would run instead of a cascade: the whole network with a linear head.

Each goes from a decoded image to a label, at batch 1. A head's time does not depend on its weights,
so these are random; a peer also gives its features, from which its accuracy can be measured.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from offramp.devices.choosing import choose_device
from offramp.devices.executors import IMAGE, SCORES
from offramp.devices.sessions import open_session
from offramp_export.graph.building import typed
from offramp_export.graph.walking import serialised
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.slicing import Slice

Pixels = NDArray[np.uint8]
Classify = Callable[[Pixels], object]
Entrants = Mapping[str, tuple[Classify, Sequence[Pixels]]]

AROUND = "around/"  # how the names of the nodes that are not the backbone's start
PEER_IMAGES = 36  # a whole network takes as long on one image as on another
_SETTLING_SECONDS = 0.1  # for the last contender's threads to stop spinning


def network_graph(networks: Networks, exit: Exit, class_count: int) -> bytes:
    network = networks.of(exit.lane)
    graph = Slice(network, exit.lane.size)
    features = graph.features(exit.cut, exit.pooling)
    weights = graph.constant(np.random.default_rng(0).normal(size=(class_count, exit.width)))
    scores = graph.op("Gemm", features, weights, transB=1, name=SCORES)
    typed(graph.inputs[0], np.uint8, [1, *networks.pixels.size, 3])
    outputs = [
        typed(scores, np.float32, [1, class_count]),
        typed(features, np.float32, [1, exit.width]),
    ]
    model, own = graph.giving(outputs), {node.name for node in network.model.graph}
    for node in (node for node in model.graph if node.name not in own):
        node.name = f"{AROUND}{node.name}"
    return serialised(model)


def onnx_runtime(graph: bytes, name: str, threads: int | None = None) -> dict[str, Classify]:
    """With its default options and with Offramp's; the table takes the faster."""
    options, device = onnxruntime.SessionOptions(), choose_device("cpu", threads)
    options.intra_op_num_threads = device.threads
    sessions = {
        f"{name}/default": onnxruntime.InferenceSession(graph, options),
        f"{name}/tuned": open_session(graph, device),
    }

    def classifier(session: Any) -> Classify:
        return lambda image: session.run(None, {IMAGE: image[np.newaxis]})[0].argmax()

    return {key: classifier(session) for key, session in sessions.items()}


def quantise_for_openvino(
    graph: bytes, images: Sequence[Pixels], saved: Path, is_transformer: bool = False
) -> Path:
    """Only the backbone is quantised, and not what Offramp puts before and after it."""
    import nncf
    import openvino

    if not saved.exists():
        samples = nncf.Dataset([image[np.newaxis] for image in images])
        model = openvino.Core().read_model(graph)
        quantised = nncf.quantize(
            model,
            samples,
            subset_size=len(images),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            ignored_scope=nncf.Scope(patterns=[f"{AROUND}.*"], validate=False),
        )
        openvino.save_model(quantised, saved, compress_to_fp16=False)
    return saved


def openvino_latency(saved: Path, threads: int | None = None) -> Classify:
    import openvino

    threads = choose_device("cpu", threads).threads
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(saved, "CPU", settings).create_infer_request()
    return lambda image: request.infer([image[np.newaxis]], share_outputs=True)[0].argmax()


def race(entrants: Entrants, rounds: int = 6) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """Each entrant's mean milliseconds, and its answers."""
    laps, answers = race_laps(entrants, rounds)
    return {name: float(np.mean(each)) for name, each in laps.items()}, answers


def race_laps(
    entrants: Entrants, rounds: int = 6, warm_up: bool = True
) -> tuple[dict[str, list[float]], dict[str, list[Any]]]:
    """Take turns through each entrant's images, and time every one.

    Entrants named `NAME/variant` are reported as NAME, by their fastest variant.
    """
    laps: dict[str, list[float]] = {name: [] for name in entrants}
    answers: dict[str, list[object]] = {name: [] for name in entrants}
    for turn in range(rounds):
        for name, (classify, images) in entrants.items():
            time.sleep(_SETTLING_SECONDS)
            if warm_up:
                classify(images[0])
            for image in images[len(images) * turn // rounds : len(images) * (turn + 1) // rounds]:
                start = time.perf_counter()
                answers[name].append(classify(image))
                laps[name].append(1000 * (time.perf_counter() - start))
    slowest_first = sorted(laps, key=lambda name: -np.mean(laps[name]))
    return {name.partition("/")[0]: laps[name] for name in slowest_first}, answers
