"""The backbone in FP32, FP16 or INT8: one graph for each, whatever the input size."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut
from offramp_export.backbones.standardising import forget_shapes
from offramp_export.graph.building import typed, with_outputs
from offramp_export.precision.convolutions import norms_as_convolutions
from offramp_export.precision.dense import is_mostly_dense, quantise_dense_layers
from offramp_export.precision.equalising import equalise
from offramp_export.precision.rounding import round_weights

# Layer norms, most activations and shape arithmetic stay in floating point.
_INT8_OPERATORS = [
    "Add", "AveragePool", "Clip", "Concat", "Conv", "Gemm", "GlobalAveragePool",
    "LeakyRelu", "MatMul", "MaxPool", "Mul", "Relu", "Sigmoid",
]  # fmt: skip


def to_fp16(backbone: Backbone) -> ir.Model:
    with _quiet():
        converted = convert_float_to_float16(
            ir.to_proto(_typed(backbone, [])), op_block_list=[], force_fp16_initializers=True
        )
    model: ir.Model = ir.from_proto(converted)
    model.graph.sort()  # the converter appends its casts at the end
    forget_shapes(model.graph)
    return model


def to_int8(
    backbone: Backbone, inputs: Sequence[NDArray[np.generic]], cuts: Sequence[Cut] = ()
) -> ir.Model:
    """Quantise statically, with activation ranges from `inputs`, keeping the tensors at `cuts`.

    Weights take 7 bits, since x86 CPUs without VNNI add pairs of products in 16 bits, which 8-bit
    weights overflow. Careful rounding wins back more than that bit costs.
    """
    model = _typed(backbone, cuts)
    if is_mostly_dense(model):
        ends = [cut for cut in backbone.cuts if cut.ends_block]
        return quantise_dense_layers(_typed(backbone, [*cuts, *ends]), inputs)
    feeds = ({backbone.image.name: batch} for batch in inputs)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, NDArray[np.generic]] | None:
            return next(feeds, None)

    with tempfile.TemporaryDirectory() as scratch, _quiet():
        source, target = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        model = norms_as_convolutions(model, inputs[0])
        ir.save(round_weights(equalise(model, inputs), inputs), source)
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
        model = ir.load(target)
    forget_shapes(model.graph)
    return model


def _typed(backbone: Backbone, cuts: Sequence[Cut]) -> ir.Model:
    """The backbone up to its last cut. The converters want outputs with a type."""
    tensors = dict.fromkeys(cut.tensor for cut in (*cuts, backbone.cuts[-1]))
    model = with_outputs(backbone.model, list(tensors))
    for output in model.graph.outputs:
        typed(output, np.float32)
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
