"""A backbone from an ONNX file, with what its converter noted in it."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from offramp.errors import BackboneError
from offramp_export.backbones.imported import Imported, Normalisation
from offramp_export.graph.editing import constant, insert, prune, rewrite
from offramp_export.graph.walking import producer

_CLASS_KEYS = ("names", "classes", "class_names", "labels", "id2label")


def read_onnx(path: Path) -> Imported:
    try:
        model = onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise BackboneError(f"{path} is not a whole ONNX model: {error}") from error
    if not model.graph.node:
        raise BackboneError(f"{path} holds no ONNX graph.")
    for value in (*model.graph.output, *model.graph.value_info):
        if not value.type.HasField("tensor_type"):  # such as a ZipMap's, which onnx-ir cannot read
            value.ClearField("type")
    imported = Imported.of(model)
    graph, notes = imported.model.graph, imported.model.metadata_props
    _replace_image_scalers(graph)
    labels = _end_at_scores(graph)
    return imported._replace(
        classes=imported.classes or labels or _classes_in(notes),
        normalisation=imported.normalisation or _normalisation_in(notes),
    )


def _replace_image_scalers(graph: ir.Graph) -> None:
    """Core ML's converter writes this operator, which ONNX has since dropped."""
    for node in [node for node in graph if node.op_type == "ImageScaler"]:
        scale = constant(graph, node.attributes.get_float("scale", 1.0), np.float32)
        bias = np.reshape(node.attributes.get_floats("bias", [0.0]), (1, -1, 1, 1))
        scaled = insert(node, "Mul", [node.inputs[0], scale])
        rewrite(node, insert(node, "Add", [scaled, constant(graph, bias, np.float32)]))


def _end_at_scores(graph: ir.Graph) -> list[str] | None:
    """Drop what turns a classifier's scores into labels, and return those if it has them."""
    labels, outputs = None, []
    for output in graph.outputs:
        if (zipped := producer(output, "ZipMap")) and zipped.inputs[0]:
            labels = list(zipped.attributes.get_strings("classlabels_strings", [])) or None
            outputs.append(zipped.inputs[0])
        elif not output.dtype or output.dtype.is_floating_point():
            outputs.append(output)
    if outputs and outputs != list(graph.outputs):
        graph.outputs.clear()
        graph.outputs.extend(dict.fromkeys(outputs))
        for weight in [value for value in graph.inputs if value.is_initializer()]:
            graph.inputs.remove(weight)
        prune(graph)
    return labels


def _classes_in(notes: Mapping[str, str]) -> list[str] | None:
    """A list of names, or a table of them by index, in JSON or as Python prints it."""
    for text in filter(None, map(notes.get, _CLASS_KEYS)):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                names = parse(text)
                if isinstance(names, dict):
                    names = [names[key] for key in sorted(names, key=int)]
                if isinstance(names, list):
                    return list(map(str, names))
    return None


def _normalisation_in(notes: Mapping[str, str]) -> Normalisation | None:
    """ONNX's own keys for an image input, as Azure's Custom Vision fills them in."""
    order = notes.get("Image.BitmapPixelFormat", "").lower()
    is_raw = notes.get("Image.NominalPixelRange", "").lower() == "nominalrange_0_255"
    if is_raw and order in ("rgb8", "bgr8"):
        return {"mean": [0], "std": [1], "bgr": order == "bgr8"}
    return None
