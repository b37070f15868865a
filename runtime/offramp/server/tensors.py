"""The images in an input tensor, from JSON or binary data.

JSON data stays text until it is known to have the declared size, since a few kilobytes of gzip
can stand for millions of Python objects.
"""

import base64
import math
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec
import numpy as np

from offramp.errors import UsageError
from offramp.server.batching import Upload

PREFIX = 4  # bytes of length before each element of a binary BYTES tensor
_SPACE = b" \t\r\n"
_PIECE_BYTES = 2**17


def read_files(shape: list[int], data: bytes | memoryview) -> Sequence[Upload]:
    """`data` is JSON text as bytes, or a view of binary data."""
    count = shape[0]
    if shape[1:] not in ([], [1]):
        raise UsageError(f"A BYTES input has the shape [images], not {shape}.")
    if isinstance(data, memoryview):
        files = list(islice(_split_elements(data), count + 1))
        if len(files) != count:
            raise UsageError(f"The binary data does not hold exactly {count} BYTES elements.")
        return files
    try:
        is_short = data.count(b",") < count
        texts = msgspec.json.decode(data, type=list[str | tuple[str]]) if is_short else []
    except msgspec.DecodeError:
        texts = []
    if len(texts) != count:
        raise UsageError(f"The shape {shape} needs {count} elements of type str, in base64.")
    try:  # the base64 program wraps its lines
        flat = (text if isinstance(text, str) else text[0] for text in texts)
        return [base64.b64decode(x.encode().translate(None, _SPACE), validate=True) for x in flat]
    except ValueError:
        raise UsageError("In JSON an image is its file in base64, never a path or URL.") from None


def read_pixels(shape: list[int], data: bytes | memoryview) -> Sequence[Upload]:
    if shape[3:] != [3]:
        raise UsageError(f"A UINT8 input has the shape [images, height, width, 3], not {shape}.")
    values = data if isinstance(data, memoryview) else b"".join(_numbers(shape, data))
    if len(values) != math.prod(shape):
        raise UsageError(f"The shape {shape} needs {math.prod(shape)} bytes, not {len(values)}.")
    return list(np.frombuffer(values, np.uint8).reshape(shape))


def _split_elements(binary: memoryview) -> Iterator[bytes]:
    while binary:
        end = PREFIX + int.from_bytes(binary[:PREFIX], "little")
        if end > len(binary):
            raise UsageError("A BYTES element runs past the end of the binary data.")
        yield bytes(binary[PREFIX:end])
        binary = binary[end:]


def _numbers(shape: list[int], text: bytes) -> Iterator[bytes]:
    """The values of an array that is flat, or nested as `shape` says, a piece at a time."""
    count, signs = math.prod(shape), text.translate(None, b"0123456789-" + _SPACE)
    wrong = f"The shape {shape} needs {count} elements of type int."
    is_nested = signs.startswith(b"[[")
    if signs.count(b",") + 1 != count or signs != _punctuation(shape if is_nested else [count]):
        raise UsageError(f"The data is not nested as it should be. {wrong}" if is_nested else wrong)
    flat, start = text.translate(None, b"[]"), 0
    while start < len(flat):
        end = flat.find(b",", start + _PIECE_BYTES) % (len(flat) + 1)
        try:
            yield bytes(msgspec.json.decode(b"[%s]" % flat[start:end], type=list[int]))
        except msgspec.DecodeError:
            raise UsageError(wrong) from None
        except ValueError:
            raise UsageError("UINT8 values are from 0 to 255.") from None
        start = end + 1


def _punctuation(shape: Sequence[int]) -> bytes:
    """The JSON of such an array, without its numbers."""
    if not shape:
        return b""
    inner = _punctuation(shape[1:])
    return b"[" + (inner + b",") * (shape[0] - 1) + inner + b"]"
