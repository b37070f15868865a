"""A plan's stage graphs, and their weights in one shared file."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import external_data_helper

from offramp.folder import WEIGHTS
from offramp_export.exits import Exit
from offramp_export.features import Extractor
from offramp_export.head_graphs import HeadGraph, finish_stage
from offramp_export.slicing import Slice

_SMALLEST_SHARED = 1024  # bytes; shape inference needs the small constants inside the graph
_ALIGNMENT = 64


def from_image(exits: Sequence[Exit]) -> list[bool]:
    """For each stage, whether it starts again from the image."""
    return [index == 0 or exits[index - 1].lane != exit.lane for index, exit in enumerate(exits)]


def stage_graphs(
    extractor: Extractor,
    exits: Sequence[Exit],
    heads: Sequence[HeadGraph],
    blends: Sequence[bool],
    class_count: int,
    confidence: str,
) -> list[onnx.ModelProto]:
    restarts, graphs = [*from_image(exits), True], []
    for index, (exit, head) in enumerate(zip(exits, heads, strict=True)):
        start = None if restarts[index] else exits[index - 1].cut
        graph = Slice(extractor.network(exit.precision), exit.size, start, exit.cut)
        scores = head(graph, graph.features(exit.cut, extractor.pooling))
        hands_over = not restarts[index + 1]
        graphs.append(
            finish_stage(graph, scores, class_count, confidence, hands_over, blends[index])
        )
    return graphs


def share_weights(graphs: Sequence[onnx.ModelProto], folder: Path) -> None:
    """Move the graphs' large tensors into the folder's weights file, each distinct one once."""
    offsets: dict[bytes, int] = {}
    with (folder / WEIGHTS).open("wb") as file:
        for tensor in (tensor for graph in graphs for tensor in graph.graph.initializer):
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
