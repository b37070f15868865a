"""What a user would run instead of a cascade: the whole network with a linear head.

Peers are only timed, so their heads hold no fitted weights. Each goes from a decoded image to a
label, at batch 1, on every core.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from offramp.devices import choose_device
from offramp.executors import IMAGE, SCORES
from offramp.sessions import open_session
from offramp_export.exits import Exit
from offramp_export.features import Extractor
from offramp_export.graphs import tensor_type
from offramp_export.slicing import Slice, feature_count

Pixels = NDArray[np.uint8]
Classify = Callable[[Pixels], object]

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


def onnx_runtime(graph: bytes, name: str) -> dict[str, Classify]:
    """With its default options and with Offramp's; the table takes the faster."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = choose_device("cpu").threads
    sessions = {
        f"{name}/default": onnxruntime.InferenceSession(graph, options),
        f"{name}/tuned": open_session(graph, choose_device("cpu")),
    }

    def classifier(session: Any) -> Classify:
        return lambda image: session.run(None, {IMAGE: image[np.newaxis]})[0].argmax()

    return {key: classifier(session) for key, session in sessions.items()}


def openvino_int8(graph: bytes, images: Sequence[Pixels], saved: Path) -> Classify:
    """Quantised by NNCF, and compiled for latency."""
    import nncf
    import openvino

    core = openvino.Core()
    if not saved.exists():
        samples = nncf.Dataset([image[np.newaxis] for image in images])
        quantised = nncf.quantize(core.read_model(graph), samples, subset_size=len(images))
        openvino.save_model(quantised, saved, compress_to_fp16=False)
    request = core.compile_model(
        saved, "CPU", {"PERFORMANCE_HINT": "LATENCY"}
    ).create_infer_request()
    return lambda image: request.infer([image[np.newaxis]], share_outputs=True)[0].argmax()


def race(
    entrants: Mapping[str, tuple[Classify, Sequence[Pixels]]], rounds: int
) -> tuple[dict[str, float], dict[str, list[object]]]:
    """Take turns through each entrant's images; return its mean milliseconds and its answers.

    Entrants named `NAME/variant` are reported as NAME, by their fastest variant.
    """
    seconds = dict.fromkeys(entrants, 0.0)
    answers: dict[str, list[object]] = {name: [] for name in entrants}
    for turn in range(rounds):
        for name, (classify, images) in entrants.items():
            share = images[len(images) * turn // rounds : len(images) * (turn + 1) // rounds]
            time.sleep(_SETTLING_SECONDS)
            classify(images[0])
            start = time.perf_counter()
            answers[name] += map(classify, share)
            seconds[name] += time.perf_counter() - start
    means: dict[str, float] = {}
    for name, (_, images) in entrants.items():
        family = name.partition("/")[0]
        means[family] = min(means.get(family, np.inf), 1000 * seconds[name] / len(images))
    return means, answers
