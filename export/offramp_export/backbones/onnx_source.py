"""A backbone from an ONNX file."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from offramp.errors import BackboneError
from offramp_export.backbones.imported import Imported


def read_onnx(path: Path) -> Imported:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise BackboneError(f"{path} is not a whole ONNX model: {error}") from error
    if not model.graph.node:
        raise BackboneError(f"{path} holds no ONNX graph.")
    return Imported.of(model)
