"""What a user would run instead of a cascade: the whole network with a linear head.

Peers are only timed, so their heads hold no fitted weights. Each goes from a decoded image to a
label, at batch 1.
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
from offramp_export.graph.building import tensor_type
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.features import Extractor
from offramp_export.lanes.slicing import Slice, feature_count

Pixels = NDArray[np.uint8]
Classify = Callable[[Pixels], object]
Entrants = Mapping[str, tuple[Classify, Sequence[Pixels]]]

PEER_IMAGES = 24  # a whole network takes as long on one image as on another
_SETTLING_SECONDS = 0.1  # for the last contender's threads to stop spinning


def network_graph(extractor: Extractor, exit: Exit, class_count: int) -> bytes:
    graph = Slice(extractor.network(exit.precision), exit.size, None, exit.cut)
    width = feature_count(extractor.backbone, exit.cut, exit.size, "average")
    weights = np.random.default_rng(0).normal(size=(class_count, width))
    features = graph.features(exit.cut, "average")
    graph.op("Gemm", features, graph.constant(weights), transB=1, name=SCORES)
    image = tensor_type(IMAGE, np.uint8, [1, *extractor.recipe.size, 3])
    model = graph.model([image], [tensor_type(SCORES, np.float32, [1, class_count])])
    return bytes(model.SerializeToString())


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


def quantise_for_openvino(graph: bytes, images: Sequence[Pixels], saved: Path) -> Path:
    import nncf
    import openvino

    if not saved.exists():
        samples = nncf.Dataset([image[np.newaxis] for image in images])
        model = openvino.Core().read_model(graph)
        quantised = nncf.quantize(model, samples, subset_size=len(images))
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
