"""Read and write the metadata of a stage file without the onnx package.

An ONNX file is a protobuf message, that is, a run of tagged fields. Only the top level is walked
here, which lets a file be checked before ONNX Runtime sees it and re-stamped without its graph
being parsed.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from offramp.errors import ModelError
from offramp.metadata import FORMAT_VERSION, StageInfo

_METADATA_PROPS = 14  # the field's number in ModelProto
_VARINT, _BYTES = 0, 2  # the only wire types at ModelProto's top level
_CHECKSUM = "sha256"


def write_stage(path: Path, graph: bytes, info: StageInfo) -> None:
    """Write `graph`, a serialised ONNX model that has no metadata, with `info` as its metadata."""
    entries = {
        key: msgspec.json.encode(value) for key, value in msgspec.structs.asdict(info).items()
    }
    entries[_CHECKSUM] = _checksum(graph, entries)
    props = (_field(1, key.encode()) + _field(2, value) for key, value in entries.items())
    path.write_bytes(graph + b"".join(_field(_METADATA_PROPS, prop) for prop in props))


def read_stage(path: Path) -> tuple[bytes, StageInfo]:
    """The inverse of `write_stage`. A file that was changed in any way is refused."""
    try:
        graph, entries = _split(path.read_bytes())
        version = int(entries["format_version"])
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format {version}, and this Offramp reads up to {FORMAT_VERSION}. "
                "Upgrade Offramp."
            )
        if entries.pop(_CHECKSUM) != _checksum(graph, entries):
            raise ModelError(f"{path} was altered after it was exported. Copy the model again.")
        fields = {key: msgspec.json.decode(value) for key, value in entries.items()}
        return graph, msgspec.convert(fields, StageInfo)
    except (ValueError, LookupError, msgspec.MsgspecError) as error:
        raise ModelError(
            f"{path} is cut short, damaged or not an Offramp stage. Copy the model again."
        ) from error


def _checksum(graph: bytes, entries: dict[str, bytes]) -> bytes:
    digest = hashlib.sha256(graph)
    for key, value in sorted(entries.items()):
        digest.update(_field(1, key.encode()) + _field(2, value))
    return msgspec.json.encode(digest.hexdigest())


def _split(message: bytes) -> tuple[bytes, dict[str, bytes]]:
    graph, entries = [], {}
    for number, whole, payload in _fields(message):
        if number == _METADATA_PROPS:
            key, value = (part for _, _, part in _fields(payload))
            entries[key.decode()] = value
        else:
            graph.append(whole)
    return b"".join(graph), entries


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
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


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
