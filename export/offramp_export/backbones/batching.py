"""Free a graph from the batch size that it was traced with."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from offramp.errors import BackboneError
from offramp_export.backbones.onnx_source import ImageInput
from offramp_export.graph.building import Builder
from offramp_export.graph.probes import Probe


def with_any_batch(
    model: onnx.ModelProto, image: ImageInput, size: tuple[int, int]
) -> onnx.ModelProto | None:
    """A form in which an image's output does not depend on its batch, if there is one."""
    output, traced = model.graph.output[0].name, image.batch or 1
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
    freed = _without_batch_constants(model, image.name, traced)
    if takes_any_batch(Probe(freed, image, values=[output])):
        return freed
    if traced > 1:
        raise BackboneError(
            f"The backbone only computes batches of {traced}. Export it with a free batch size."
        )
    return None


def _without_batch_constants(model: onnx.ModelProto, image: str, traced: int) -> onnx.ModelProto:
    """A guess, which the caller checks: Reshapes lead with the batch, and class tokens repeat."""
    builder = Builder(model, prefix="any_batch")
    weights = {weight.name: weight for weight in model.graph.initializer}
    batch = builder.op("Shape", image, end=1)

    def free_shape(lead: int, *rest: int) -> str:
        if -1 not in rest:
            return builder.integers(-1, *rest)  # also where the lead is batch × heads
        first = batch if lead == traced else builder.integers(lead)
        return builder.op("Concat", first, builder.integers(*rest), axis=0)

    def repeated(name: str) -> str:
        token = numpy_helper.to_array(weights[name])
        if token.ndim < 3 or len(token) != traced:
            return name
        shape = builder.op("Concat", batch, builder.integers(*token.shape[1:]), axis=0)
        return builder.op("Expand", builder.constant(token[:1], token.dtype), shape)

    for node in model.graph.node:
        inputs = list(node.input)
        if node.op_type in ("Gather", "Reshape") and inputs[1] in weights:
            if shape := _target_shape(node.op_type, numpy_helper.to_array(weights[inputs[1]])):
                node = helper.make_node("Reshape", [inputs[0], free_shape(*shape)], node.output)
        elif node.op_type == "Concat":
            inputs = [repeated(name) if name in weights else name for name in inputs]
            node = helper.make_node("Concat", inputs, node.output, axis=node.attribute[0].i)
        builder.nodes.append(node)
    return builder.model(model.graph.input, model.graph.output)


def _target_shape(op_type: str, operand: NDArray[np.int64]) -> list[int]:
    """Empty unless the node reshapes. PyTorch writes as_strided as a Gather of every element."""
    if op_type == "Reshape":
        return list(operand.tolist())
    takes_all = operand.ndim > 1 and np.array_equal(operand.ravel(), np.arange(operand.size))
    return list(operand.shape) if takes_all else []
