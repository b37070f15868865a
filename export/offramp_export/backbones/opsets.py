"""Bring a network to the one opset that stages are written in.

Above it, ONNX Runtime has no CUDA kernel for some everyday operators (MaxPool from 22 in version
1.32; Resize, ReduceMax, Flatten and Identity in 1.24). They run on the CPU, and their stage then
loses its CUDA graph.
"""

import logging

import onnx
import onnx.inliner
import onnx_ir as ir
from onnx import version_converter
from onnx.helper import get_attribute_value

from offramp.errors import BackboneError, first_line
from offramp_export.graph.building import IR_VERSION, OPSET

log = logging.getLogger(__name__)

_STANDARD = ("", "ai.onnx")
_NEWER_MODES = {"half_pixel_symmetric", "wrap"}  # of Resize and Pad; the converter lets them by
_FAILURES = (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError)


def opset_of(model: ir.Model) -> int:
    return max(model.opset_imports.get(domain, 0) for domain in _STANDARD)


def in_usual_opset(model: ir.Model) -> ir.Model:
    """A network that needs its newer opset keeps it."""
    model.ir_version = IR_VERSION  # before 4, weights had to be inputs as well
    opset = opset_of(model)
    if opset == OPSET:
        return model
    try:
        return _converted(model) if opset < OPSET else _lowered(model)
    except _FAILURES as error:
        if opset < OPSET:
            raise BackboneError(
                f"The backbone's opset {opset} cannot be raised to {OPSET}: {error}\n"
                f"Export it again with opset {OPSET}."
            ) from error
        log.warning(
            "The backbone stays at opset %d, where a GPU may run it slowly: %s",
            opset,
            first_line(error),
        )
        return model


def _converted(model: ir.Model) -> ir.Model:
    return ir.from_proto(version_converter.convert_version(ir.to_proto(model), OPSET))


def _lowered(model: ir.Model) -> ir.Model:
    model = _spelt_out(model)
    for node in model.graph.all_nodes():
        for name in _newer_attributes(node):
            if _changes_nothing(node, name, opset_of(model)):
                del node.attributes[name]
    if too_new := {node.op_type for node in model.graph.all_nodes() if _needs_newer(node)}:
        raise RuntimeError(f"opset {OPSET} cannot express its {', '.join(sorted(too_new))}.")
    return _converted(model)


def _spelt_out(model: ir.Model) -> ir.Model:
    """A copy with newer operators, such as Gelu, replaced by their definitions in older ones."""
    newer = {(node.domain, node.op_type) for node in model.graph.all_nodes() if _is_newer(node)}
    typed = onnx.shape_inference.infer_shapes(ir.to_proto(model))  # definitions depend on types
    inlined = onnx.inliner.inline_selected_functions(typed, [*newer], inline_schema_functions=True)
    model = ir.from_proto(inlined)
    for node in model.graph.all_nodes():
        if node.op_type == "Sum" and len(node.inputs) == 2:
            node.op_type = "Add"  # or ONNX Runtime does not know a GELU for one
    return model


def _needs_newer(node: ir.Node) -> bool:
    values = [x.value for x in node.attributes.values() if x.type == ir.AttributeType.STRING]
    return _is_newer(node) or bool(_newer_attributes(node) or _NEWER_MODES.intersection(values))


def _is_newer(node: ir.Node) -> bool:
    if node.domain not in _STANDARD:
        return False
    return not onnx.defs.has(node.op_type, OPSET) or _schema(node, OPSET).deprecated


def _newer_attributes(node: ir.Node) -> list[str]:
    if node.domain not in _STANDARD or _is_newer(node):
        return []
    return [name for name in node.attributes if name not in _schema(node, OPSET).attributes]


def _changes_nothing(node: ir.Node, name: str, opset: int) -> bool:
    if name == "dilations":  # its default depends on the rank, so no schema holds it
        return set(node.attributes[name].as_ints()) == {1}
    default = _schema(node, opset).attributes[name].default_value
    given = get_attribute_value(ir.serde.serialize_attribute(node.attributes[name]))
    return bool(default.name and given == get_attribute_value(default))


def _schema(node: ir.Node, opset: int) -> onnx.defs.OpSchema:
    return onnx.defs.get_schema(node.op_type, opset)
