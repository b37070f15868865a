"""ONNX models of one node, written out by hand since the runtime has no onnx package."""

from collections.abc import Mapping

from offramp.stage_files import _field

FLOAT, UINT8, INT64 = 1, 2, 7  # TensorProto.DataType
OUTPUT = "output"
_IR_VERSION, _OPSET = 8, 18


def one_node(operator: str, inputs: Mapping[str, int], output_type: int) -> bytes:
    """`inputs` maps names to element types, of any shape. Fields are as in onnx.proto."""
    node = b"".join(_text(1, name) for name in inputs) + _text(2, OUTPUT) + _text(4, operator)
    graph = _field(1, node) + _text(2, operator)
    graph += b"".join(_field(11, _value_info(*each)) for each in inputs.items())
    graph += _field(12, _value_info(OUTPUT, output_type))
    return _number(1, _IR_VERSION) + _field(7, graph) + _field(8, _text(1, "") + _number(2, _OPSET))


def _value_info(name: str, element_type: int) -> bytes:
    return _text(1, name) + _field(2, _field(1, _number(1, element_type)))


def _text(field: int, value: str) -> bytes:
    return _field(field, value.encode())


def _number(field: int, value: int) -> bytes:
    return bytes([field << 3, value])  # both are small enough for a byte
