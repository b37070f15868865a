"""A plan's stage graphs, and their weights in one shared file."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper

from offramp.devices.executors import CONFIDENCE, EARLIER_SCORES, SCORES
from offramp.format.folder import WEIGHTS
from offramp_calibrate.familiarity import Familiarity
from offramp_export.graph.building import tensor_type
from offramp_export.lanes.exits import Exit, pooled_for
from offramp_export.lanes.features import Extractor
from offramp_export.lanes.slicing import Slice
from offramp_export.write.confidences import CONFIDENCE_GRAPHS, with_familiarity
from offramp_export.write.heads import HeadGraph

_SMALLEST_SHARED = 1024  # bytes; shape inference needs the small constants inside the graph
_ALIGNMENT = 64


class Ending(NamedTuple):
    """What a stage makes of its pooled features."""

    head: HeadGraph
    blend: float = 0  # the weight of the previous stage's scores
    familiarity: Familiarity | None = None


def from_image(exits: Sequence[Exit]) -> list[bool]:
    """For each stage, whether it starts again from the image."""
    return [index == 0 or exits[index - 1].lane != exit.lane for index, exit in enumerate(exits)]


def stage_graphs(
    extractor: Extractor,
    exits: Sequence[Exit],
    endings: Sequence[Ending],
    class_count: int,
    confidence: str,
) -> list[onnx.ModelProto]:
    restarts, graphs = [*from_image(exits), True], []
    for index, (exit, ending) in enumerate(zip(exits, endings, strict=True)):
        start = None if restarts[index] else exits[index - 1].cut
        graph = Slice(extractor.network(exit.precision), exit.size, start, exit.cut)
        cuts = (exit.cut, pooled_for(extractor.backbone, exit).cut)
        features = {cut: graph.features(cut, extractor.pooling) for cut in dict.fromkeys(cuts)}
        _finish(graph, features[cuts[0]], features[cuts[1]], ending, confidence)
        per_class = [graph.batch, class_count]
        inputs = [
            graph.input,
            *[tensor_type(EARLIER_SCORES, np.float32, per_class)] * (ending.blend > 0),
        ]
        outputs = [
            tensor_type(SCORES, np.float32, per_class),
            tensor_type(CONFIDENCE, np.float32, [graph.batch]),
        ]
        if not restarts[index + 1]:
            outputs.append(graph.hand_over())
        graphs.append(graph.model(inputs, outputs))
    return graphs


def _finish(graph: Slice, features: str, pooled: str, ending: Ending, measure: str) -> None:
    scores = ending.head(graph, features)
    if ending.blend:
        own = graph.op("Mul", scores, graph.constant(1 - ending.blend))
        scores = graph.op("Add", own, graph.op("Mul", EARLIER_SCORES, graph.constant(ending.blend)))
    confidence = CONFIDENCE_GRAPHS[measure](graph, scores)
    if ending.familiarity:
        confidence = with_familiarity(graph, ending.familiarity, pooled, scores, confidence)
    graph.op("Identity", scores, name=SCORES)
    graph.op("Identity", confidence, name=CONFIDENCE)


def share_weights(graphs: Iterable[onnx.ModelProto], folder: Path) -> list[bytes]:
    """Serialise graphs, with their large tensors in the folder's weights file, each only once."""
    offsets: dict[bytes, int] = {}
    with (folder / WEIGHTS).open("wb") as file:
        return [_without_weights(graph, file, offsets) for graph in graphs]


def _without_weights(graph: onnx.ModelProto, file: BinaryIO, offsets: dict[bytes, int]) -> bytes:
    for tensor in graph.graph.initializer:
        content = onnx.numpy_helper.to_array(tensor).tobytes()
        if len(content) < _SMALLEST_SHARED:
            continue
        digest = hashlib.sha256(content).digest()
        if digest not in offsets:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[digest] = file.tell()
            file.write(content)
        tensor.CopyFrom(
            onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=b""
            )
        )
        external_data_helper.set_external_data(tensor, WEIGHTS, offsets[digest], len(content))
        tensor.ClearField("raw_data")
    return bytes(graph.SerializeToString())
