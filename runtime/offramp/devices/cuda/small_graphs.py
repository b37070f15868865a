"""ONNX models of a node or two, written out by hand since the runtime has no onnx package."""

from collections.abc import Mapping, Sequence

from offramp.format.protobuf import bytes_field, number_field

FLOAT, UINT8, INT64 = 1, 2, 7  # TensorProto.DataType
OUTPUT = "output"
SEND = {"cuda": "MemcpyFromHost", "cpu": "Identity"}  # the operator that copies from the host
FETCH = {"cuda": "MemcpyToHost", "cpu": "Identity"}  # and to it
_IR_VERSION, _OPSET = 8, 18

Node = tuple[str, Sequence[str], str]
"""An operator, the names that it reads, and the name that it writes."""


def small_graph(nodes: Sequence[Node], inputs: Mapping[str, int], output_type: int) -> bytes:
    """`inputs` maps names to element types, of any shape. Fields are as in onnx.proto."""
    graph = b"".join(bytes_field(1, _node(*node)) for node in nodes) + _text(2, "offramp")
    graph += b"".join(bytes_field(11, _value_info(*each)) for each in inputs.items())
    graph += bytes_field(12, _value_info(OUTPUT, output_type))
    return (
        number_field(1, _IR_VERSION)
        + bytes_field(7, graph)
        + bytes_field(8, _text(1, "") + number_field(2, _OPSET))
    )


def _node(operator: str, inputs: Sequence[str], output: str) -> bytes:
    return b"".join(_text(1, name) for name in inputs) + _text(2, output) + _text(4, operator)


def _value_info(name: str, element_type: int) -> bytes:
    return _text(1, name) + bytes_field(2, bytes_field(1, number_field(1, element_type)))


def _text(field: int, value: str) -> bytes:
    return bytes_field(field, value.encode())
