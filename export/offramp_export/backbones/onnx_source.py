"""Bring any ONNX image network into one form: one input, one output, free batch and size."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError, EncodeError
from onnx import TensorProto, helper, numpy_helper, version_converter

from offramp.errors import BackboneError
from offramp_export.graph.building import IR_VERSION, OPSET, nodes_behind, untyped, with_outputs

_QUANTISERS = {"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"}


@dataclass(frozen=True)
class ImageInput:
    name: str
    dtype: np.dtype[np.generic]
    channels: int
    channels_last: bool
    batch: int | None  # as the file fixes them
    size: tuple[int, int] | None

    def shape(self, batch: int | str, height: int | str, width: int | str) -> list[int | str]:
        if self.channels_last:
            return [batch, height, width, self.channels]
        return [batch, self.channels, height, width]


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise BackboneError(f"{path} is not a whole ONNX model: {error}") from error
    if not model.graph.node:
        raise BackboneError(f"{path} holds no ONNX graph.")
    return model


def find_image_input(model: onnx.ModelProto) -> ImageInput:
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs)
        raise BackboneError(f"A backbone takes one input, the image. This one takes: {names}.")
    tensor = inputs[0].type.tensor_type
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    if len(dims) == 4 and dims[1] is None and dims[3] is None:
        dims[1] = _channels_of_first_convolution(model)
    if len(dims) != 4 or not {dims[1], dims[3]} & {1, 3}:
        shown = " × ".join(str(dim or "?") for dim in dims)
        raise BackboneError(
            f"The backbone's input is {shown or 'of no stated shape'}. It must be a batch of "
            "images with 1 or 3 channels, first or last."
        )
    channels_last = dims[1] not in (1, 3)
    channels, height, width = (dims[3], dims[1], dims[2]) if channels_last else dims[1:]
    assert channels
    is_half = tensor.elem_type == TensorProto.FLOAT16  # `standardise` widens it
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT if is_half else tensor.elem_type)
    size = (height, width) if height and width else None
    return ImageInput(inputs[0].name, dtype, channels, channels_last, dims[0], size)


def _channels_of_first_convolution(model: onnx.ModelProto) -> int | None:
    """For files that name every axis and fix none, as Hugging Face's exporter writes them."""
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Transpose":
            break
        if node.op_type == "Conv" and node.input[1] in weights:
            return int(weights[node.input[1]].dims[1])
    return None


def standardise(model: onnx.ModelProto, image: ImageInput) -> onnx.ModelProto:
    """Free the input's batch and size, raise the opset, and fold constants and batch norms."""
    _refuse_quantised(model.graph)
    _widen_float16(model.graph)
    main = max(model.graph.output, key=lambda out: len(nodes_behind(model.graph.node, [out.name])))
    output = main.name
    model = _raise_opset(model)
    free = image.shape("batch", "height", "width")
    dtype = helper.np_dtype_to_tensor_dtype(image.dtype)
    del model.graph.input[:], model.graph.output[:], model.graph.value_info[:]
    model.graph.input.append(helper.make_tensor_value_info(image.name, dtype, free))
    model.graph.output.append(untyped(output))
    model = with_outputs(_fold(model), [untyped(output)])
    _drop_single_concats(model)
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(IR_VERSION, needed)
    return model


def _refuse_quantised(graph: onnx.GraphProto) -> None:
    if any(node.op_type in _QUANTISERS for node in graph.node):
        raise BackboneError(
            "The backbone is already quantised. Give the floating-point network that it was made "
            "from; Offramp quantises it where that pays."
        )


def _widen_float16(graph: onnx.GraphProto) -> None:
    """Every precision starts from FP32, which holds float16 weights exactly."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.HasField("g"):
            _widen_float16(attribute.g)


def _opset(model: onnx.ModelProto) -> int:
    return max(int(each.version) for each in model.opset_import if each.domain in ("", "ai.onnx"))


def _raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = _opset(model)
    model.ir_version = IR_VERSION  # before 4, weights had to be inputs as well
    if opset >= OPSET:
        return model
    try:
        return version_converter.convert_version(model, OPSET)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise BackboneError(
            f"The backbone's opset {opset} cannot be raised to {OPSET}: {error}\n"
            f"Export it again with opset {OPSET}."
        ) from error


def _fold(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's basic level: the one that writes only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(Path(scratch, "folded.onnx"))
        try:
            onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )
        except EncodeError as error:
            raise BackboneError("Backbones of more than 2 GB are not supported.") from error
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise BackboneError(
                f"ONNX Runtime {onnxruntime.__version__} cannot open the backbone, of opset "
                f"{_opset(model)}: {str(error).strip()}\n"
                f"Export it again with standard operators of opset {OPSET}."
            ) from error
        return onnx.load(options.optimized_model_filepath)


def _drop_single_concats(model: onnx.ModelProto) -> None:
    """DenseNet has a Concat of one tensor, which the INT8 kernel for Concat refuses."""
    for node in model.graph.node:
        if node.op_type == "Concat" and len(node.input) == 1:
            node.op_type = "Identity"
            del node.attribute[:]
