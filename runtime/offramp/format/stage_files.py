"""Read and write the metadata of a stage file without the onnx package.

An ONNX file is a protobuf message, that is, a run of tagged fields. Only the top level is walked
here, which lets a file be checked before ONNX Runtime sees it and re-stamped without its graph
being parsed.
"""

import hashlib
from pathlib import Path

import msgspec

from offramp.errors import ModelError
from offramp.format import protobuf
from offramp.format.metadata import FORMAT_VERSION, StageInfo

_METADATA_PROPS = 14  # the field's number in ModelProto
_CHECKSUM = "sha256"


def write_stage(path: Path, graph: bytes, info: StageInfo) -> None:
    """Write `graph`, a serialised ONNX model that has no metadata, with `info` as its metadata."""
    entries = {
        key: msgspec.json.encode(value) for key, value in msgspec.structs.asdict(info).items()
    }
    entries[_CHECKSUM] = _checksum(graph, entries)
    props = (_entry(key, value) for key, value in entries.items())
    path.write_bytes(
        graph + b"".join(protobuf.bytes_field(_METADATA_PROPS, prop) for prop in props)
    )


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


def _entry(key: str, value: bytes) -> bytes:
    return protobuf.bytes_field(1, key.encode()) + protobuf.bytes_field(2, value)


def _checksum(graph: bytes, entries: dict[str, bytes]) -> bytes:
    digest = hashlib.sha256(graph)
    for key, value in sorted(entries.items()):
        digest.update(_entry(key, value))
    return msgspec.json.encode(digest.hexdigest())


def _split(message: bytes) -> tuple[bytes, dict[str, bytes]]:
    graph, entries = [], {}
    for number, whole, payload in protobuf.fields(message):
        if number == _METADATA_PROPS:
            key, value = (part for _, _, part in protobuf.fields(payload))
            entries[key.decode()] = value
        else:
            graph.append(whole)
    return b"".join(graph), entries
