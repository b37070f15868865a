"""A fitted plan's stage graphs, and their weights in one shared file."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from offramp.format.folder import WEIGHTS, StageGraph
from offramp_export.graph.walking import serialised
from offramp_export.lanes.slicing import Slice, stage_graphs
from offramp_export.plan.fitting import FittedPlan, Stage
from offramp_export.write.confidences import CONFIDENCE_GRAPHS, with_familiarity
from offramp_export.write.heads import head_graph

_SMALLEST_SHARED = 1024  # bytes; shape inference needs the small constants inside the graph
_ALIGNMENT = 64


def plan_graphs(plan: FittedPlan) -> list[ir.Model]:
    measure, class_count = plan.job.request.rule.confidence, len(plan.job.task.classes)
    endings = [partial(_answer, stage, measure, class_count) for stage in plan.stages]
    return stage_graphs(plan.job.networks.of, plan.exits, endings)


def _answer(stage: Stage, measure: str, class_count: int, graph: Slice) -> list[ir.Value]:
    scores = head_graph(stage.head)(graph, graph.features(stage.exit.cut, stage.exit.pooling))
    if stage.blend:
        own = graph.op("Mul", scores, graph.constant(1 - stage.blend))
        earlier = graph.op("Mul", graph.earlier_scores(class_count), graph.constant(stage.blend))
        scores = graph.op("Add", own, earlier)
    confidence = CONFIDENCE_GRAPHS[measure](graph, scores)
    if stage.vetting:
        judged = graph.features(stage.vetting.exit.cut, stage.vetting.exit.pooling)
        confidence = with_familiarity(graph, stage.vetting.measure, judged, scores, confidence)
    return graph.answer(scores, confidence, class_count)


def share_weights(graphs: Iterable[ir.Model], folder: Path) -> list[bytes]:
    """Serialise graphs, with their large tensors in the folder's weights file, each only once."""
    offsets: dict[bytes, int] = {}
    with (folder / WEIGHTS).open("wb") as file:
        return [_without_weights(graph, file, offsets) for graph in graphs]


def with_weights(stage: StageGraph) -> ir.Model:
    """The inverse of `share_weights`."""
    model = ir.from_proto(onnx.load_from_string(stage.graph))
    for name, weight in model.graph.initializers.items():
        if isinstance(tensor := weight.const_value, ir.ExternalTensor):
            place = tensor.size, tensor.offset or 0
            flat = np.frombuffer(stage.weights, tensor.dtype.numpy(), *place)
            weight.const_value = ir.tensor(flat.reshape(tensor.shape.numpy()), name=name)
    return model


def _without_weights(model: ir.Model, file: BinaryIO, offsets: dict[bytes, int]) -> bytes:
    for name, weight in model.graph.initializers.items():
        tensor = weight.const_value
        if tensor is None or tensor.nbytes < _SMALLEST_SHARED:
            continue
        content = tensor.tobytes()
        digest = hashlib.sha256(content).digest()
        if digest not in offsets:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets[digest] = file.tell()
            file.write(content)
        shape = ir.Shape(tensor.shape.numpy())
        weight.const_value = ir.ExternalTensor(
            WEIGHTS, offsets[digest], len(content), tensor.dtype, shape=shape, name=name
        )
    return serialised(model)
