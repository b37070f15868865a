"""The backbone in FP32, FP16 or INT8: one graph for each, whatever the input size."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from offramp.format.metadata import Recipe
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.building import tensor_type, with_outputs
from offramp_export.precision.convolutions import norms_as_convolutions
from offramp_export.precision.equalising import equalise
from offramp_export.precision.rounding import round_weights

# Layer norms, most activations and shape arithmetic stay in floating point.
_INT8_OPERATORS = [
    "Add", "AveragePool", "Clip", "Concat", "Conv", "Gemm", "GlobalAveragePool",
    "LeakyRelu", "MatMul", "MaxPool", "Mul", "Relu", "Sigmoid",
]  # fmt: skip


@dataclass(frozen=True)
class Network:
    """A backbone in one precision."""

    backbone: Backbone
    recipe: Recipe
    precision: str
    model: onnx.ModelProto
    digest: str  # equal digests compute the same from the same pixels

    @property
    def input_dtype(self) -> np.dtype[np.generic]:
        return onnx.helper.tensor_dtype_to_np_dtype(
            self.model.graph.input[0].type.tensor_type.elem_type
        )

    def tensor_at(self, cut: Cut) -> tuple[str, np.dtype[np.generic], Sequence[str]]:
        """The tensor that crosses a cut, its type and, if it is INT8, its scale and zero point."""
        for node in self.model.graph.node:
            if node.output[0] == f"{cut.tensor}_QuantizeLinear_Output":
                return node.output[0], np.dtype(np.uint8), node.input[1:]
        return cut.tensor, np.dtype(np.float16 if self.precision == "fp16" else np.float32), ()


def to_fp16(backbone: Backbone) -> onnx.ModelProto:
    with _quiet():
        model: onnx.ModelProto = convert_float_to_float16(
            _typed(backbone, []), op_block_list=[], force_fp16_initializers=True
        )
    del model.graph.value_info[:]
    return _sorted(model)


def to_int8(
    backbone: Backbone, inputs: Sequence[NDArray[np.generic]], cuts: Sequence[Cut] = ()
) -> onnx.ModelProto:
    """Quantise statically, with activation ranges from `inputs`, keeping the tensors at `cuts`.

    Weights take 7 bits, since x86 CPUs without VNNI add pairs of products in 16 bits, which 8-bit
    weights overflow. Careful rounding wins back more than that bit costs.
    """
    feeds = ({backbone.image.name: batch} for batch in inputs)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, NDArray[np.generic]] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as scratch, _quiet():
        source, target = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        model = norms_as_convolutions(_typed(backbone, cuts), inputs[0])
        onnx.save(round_weights(equalise(model, inputs), inputs), source)
        quantization.quantize_static(
            source,
            target,
            Reader(),
            op_types_to_quantize=_INT8_OPERATORS,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            calibration_providers=["CPUExecutionProvider"],
        )
        return onnx.load(target)


def _typed(backbone: Backbone, cuts: Sequence[Cut]) -> onnx.ModelProto:
    """The backbone up to its last cut. The converters want outputs with a type."""
    tensors = dict.fromkeys(cut.tensor for cut in (*cuts, backbone.cuts[-1]))
    return with_outputs(backbone.model, [tensor_type(name, np.float32, None) for name in tensors])


def _sorted(model: onnx.ModelProto) -> onnx.ModelProto:
    """The FP16 converter appends its casts at the end of the graph."""
    quantization.onnx_model.ONNXModel(model).topological_sort()
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The converters advise on the root logger about steps that were taken here in another way."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
