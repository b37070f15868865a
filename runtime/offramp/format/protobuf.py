"""The protobuf wire format, as far as the top of an ONNX file needs it: the runtime has no onnx."""

from collections.abc import Iterator

_VARINT, _BYTES = 0, 2  # the only wire types at ModelProto's top level


def fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield each field's number, its whole encoding and its payload."""
    start = 0
    while start < len(message):
        tag, position = _read_varint(message, start)
        value, position = _read_varint(message, position)
        end = position + (value if tag & 7 == _BYTES else 0)
        if tag & 7 not in (_VARINT, _BYTES) or end > len(message):
            raise ValueError("not a whole ONNX model")
        yield tag >> 3, message[start:end], message[position:end]
        start = end


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("unfinished number")


def bytes_field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(payload)) + payload


def number_field(number: int, value: int) -> bytes:
    return _varint(number << 3 | _VARINT) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
