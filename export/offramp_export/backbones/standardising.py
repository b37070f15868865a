"""Bring any ONNX image network into one form: one input, one output, free batch and size."""

import tempfile
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import EncodeError

from offramp.errors import BackboneError, DiskError
from offramp_export.backbones.fusing import fuse
from offramp_export.backbones.opsets import in_usual_opset, opset_of
from offramp_export.graph.building import IR_VERSION, OPSET, typed, with_outputs
from offramp_export.graph.image_input import ImageInput
from offramp_export.graph.walking import name_of, nodes_behind, serialised, values_by_name

_QUANTISERS = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}
_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def standardise(model: ir.Model, image: ImageInput) -> ir.Model:
    """Free the input's batch and size, settle the opset, and fold constants and batch norms."""
    if any(node.op_type in _QUANTISERS for node in model.graph):
        raise BackboneError(
            "The backbone is already quantised. Give the floating-point network that it was made "
            "from; Offramp quantises it where that pays."
        )
    deepest = name_of(max(model.graph.outputs, key=lambda output: len(nodes_behind([output]))))
    was_newer, model = opset_of(model) > OPSET, in_usual_opset(model)
    values = values_by_name(model.graph)
    free = typed(values[image.name], image.dtype, image.shape("batch", "height", "width"))
    model.graph.inputs.clear()
    model.graph.inputs.append(free)
    model.graph.outputs.clear()
    model.graph.outputs.append(values[deepest])
    forget_shapes(model.graph)
    # The constants in a newer operator's definition are folded only the second time.
    model = with_outputs(_fold(_fold(model) if was_newer else model))
    forget_shapes(model.graph)
    _drop_single_concats(model.graph)
    fuse(model.graph)
    opsets = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    model.ir_version = max(IR_VERSION, needed)
    return model


def forget_shapes(graph: ir.Graph, kept: Collection[ir.Value] = ()) -> None:
    """They hold at one size only, and a reader infers them at its own."""
    for node in graph:
        for value in node.outputs:
            if value not in kept:
                value.shape = value.type = None


def widen_float16(model: ir.Model) -> None:
    """Every precision starts from FP32, which holds float16 weights exactly."""

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(tensor.numpy().astype(np.float32)) if tensor.dtype == _HALF else tensor

    for value in ir.convenience.create_value_mapping(model.graph).values():
        if value.const_value is not None:
            value.const_value = widened(value.const_value)
        if value.dtype == _HALF:
            value.type = ir.TensorType(_FLOAT)
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR:
                node.attributes.add(ir.AttrTensor(name, widened(attribute.as_tensor())))
            elif name == "to" and attribute.value == _HALF:
                node.attributes.add(ir.AttrInt64(name, _FLOAT))


def _fold(model: ir.Model) -> ir.Model:
    """ONNX Runtime's basic level: the one that writes only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(Path(scratch, "folded.onnx"))
        try:
            onnxruntime.InferenceSession(
                serialised(model), options, providers=["CPUExecutionProvider"]
            )
        except EncodeError as error:
            raise BackboneError("Backbones of more than 2 GB are not supported.") from error
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if "serialization failed" in str(error):  # all that it says of a full disk
                raise DiskError(
                    f"Cannot write to {scratch}. Free some space, or set TMPDIR to another place."
                ) from error
            raise BackboneError(
                f"ONNX Runtime {onnxruntime.__version__} cannot open the backbone, of opset "
                f"{opset_of(model)}: {str(error).strip()}\n"
                f"Export it again with standard operators of opset {OPSET}."
            ) from error
        return ir.load(options.optimized_model_filepath)


def _drop_single_concats(graph: ir.Graph) -> None:
    """DenseNet has a Concat of one tensor, which the INT8 kernel for Concat refuses."""
    for node in graph:
        if node.op_type == "Concat" and len(node.inputs) == 1:
            node.op_type = "Identity"
            node.attributes.clear()
