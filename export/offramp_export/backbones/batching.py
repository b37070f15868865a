"""Free a graph from the batch size that it was traced with."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from offramp.errors import BackboneError
from offramp_export.graph.building import Builder
from offramp_export.graph.image_input import ImageInput, Size
from offramp_export.graph.probes import Probe
from offramp_export.graph.walking import array, name_of


def with_any_batch(model: ir.Model, image: ImageInput, size: Size) -> ir.Model | None:
    """A form in which an image's output does not depend on its batch, if there is one."""
    output, traced = name_of(model.graph.outputs[0]), image.batch or 1
    probe = Probe(model, image, values=[output])
    expected = probe.run(traced, size)[1][output].astype(np.float32).ravel()

    def takes_any_batch(candidate: Probe) -> bool:
        try:
            got = candidate.run(traced + 2, size)[1][output].astype(np.float32)
        except BackboneError:
            return False
        if got.shape[:1] != (traced + 2,) or got[:traced].size != expected.size:
            return False
        tolerance = 1e-3 * np.abs(expected).max()
        return np.allclose(got[:traced].ravel(), expected, rtol=0, atol=tolerance)

    if takes_any_batch(probe):
        return model
    freed = _without_batch_constants(model, traced)
    if takes_any_batch(Probe(freed, image, values=[output])):
        return freed
    if traced > 1:
        raise BackboneError(
            f"The backbone only computes batches of {traced}. Export it with a free batch size."
        )
    return None


def _without_batch_constants(model: ir.Model, traced: int) -> ir.Model:
    """A guess, which the caller checks: Reshapes lead with the batch, and class tokens repeat."""
    graph = Builder(model)
    nodes, batch = list(graph.graph), graph.op("Shape", *graph.source_inputs, end=1)

    def free_shape(lead: int, *rest: int) -> ir.Value:
        if -1 not in rest:
            return graph.integers(-1, *rest)  # also where the lead is batch × heads
        first = batch if lead == traced else graph.integers(lead)
        return graph.op("Concat", first, graph.integers(*rest), axis=0)

    def repeated(value: ir.Value | None) -> ir.Value | None:
        token = array(value)
        if token is None or token.ndim < 3 or len(token) != traced:
            return value
        shape = graph.op("Concat", batch, graph.integers(*token.shape[1:]), axis=0)
        return graph.op("Expand", graph.constant(token[:1], token.dtype), shape)

    for node in nodes:
        if node.op_type in ("Gather", "Reshape") and (operand := array(node.inputs[1])) is not None:
            if shape := _target_shape(node.op_type, operand):
                reshaped = graph.op("Reshape", node.inputs[0], free_shape(*shape))
                graph.replace(name_of(node.outputs[0]), reshaped)
        elif node.op_type == "Concat":
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, repeated(value))
    return graph.model(graph.source_inputs, [graph[name_of(model.graph.outputs[0])]])


def _target_shape(op_type: str, operand: NDArray[np.int64]) -> list[int]:
    """Empty unless the node reshapes. PyTorch writes as_strided as a Gather of every element."""
    if op_type == "Reshape":
        return list(operand.tolist())
    takes_all = operand.ndim > 1 and np.array_equal(operand.ravel(), np.arange(operand.size))
    return list(operand.shape) if takes_all else []
