"""The Open Inference Protocol v2 over REST, with the binary tensor extension. No I/O here."""

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException

from offramp.errors import UsageError
from offramp.predictions import Prediction
from offramp.server.batching import Upload

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MODEL_VERSION = "1"
_PREFIX = 4  # bytes of length before each element of a binary BYTES tensor

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _Output(NamedTuple):
    datatype: str
    dimensions: int
    value: Callable[[Prediction], object]


# A tensor holds no null, so a rejected image has an empty label and a probability of 0.
_OUTPUTS = {
    "label": _Output("BYTES", 1, lambda p: p.label or ""),
    "probability": _Output("FP32", 1, lambda p: p.probability or 0),
    "exit": _Output("INT32", 1, lambda p: p.exit),
    "reason": _Output("BYTES", 1, lambda p: p.reason or ""),
    "top_labels": _Output("BYTES", 2, lambda p: [label for label, _ in p.top_k]),
    "top_probabilities": _Output("FP32", 2, lambda p: [value for _, value in p.top_k]),
}
_DTYPES = {"BYTES": "O", "FP32": "<f4", "INT32": "<i4"}


class _Parameters(msgspec.Struct, frozen=True):
    """Those that the server reads, of a request, an input or an output. Others are ignored."""

    top_k: Size = 1
    binary_data_output: bool = False
    binary_data_size: Annotated[int, msgspec.Meta(ge=0)] | None = None
    binary_data: bool | None = None
    classification: int = 0


class _Input(msgspec.Struct):
    name: str
    shape: Annotated[list[Size], msgspec.Meta(min_length=1, max_length=4)]
    datatype: Literal["BYTES", "UINT8"]
    data: list[Any] | None = None
    parameters: _Parameters = _Parameters()


class _WantedOutput(msgspec.Struct):
    name: str
    parameters: _Parameters = _Parameters()


class _Header(msgspec.Struct):
    inputs: list[_Input]
    id: str | None = None
    parameters: _Parameters = _Parameters()
    outputs: list[_WantedOutput] | None = None


class Inference(NamedTuple):
    images: Sequence[Upload]
    top_k: int
    outputs: dict[str, bool]  # each that is wanted, and whether as binary
    id: str | None


def model_metadata(name: str) -> dict[str, Any]:
    return {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": "offramp_onnx",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": key, "datatype": output.datatype, "shape": [-1] * output.dimensions}
            for key, output in _OUTPUTS.items()
        ],
    }


def parse_request(body: bytes, json_length: str | None, most_images: int) -> Inference:
    """`json_length` is the header that splits the body."""
    try:
        split = len(body) if json_length is None else int(json_length)
        if not 0 <= split <= len(body):
            raise ValueError(f"{JSON_LENGTH_HEADER} must be from 0 to {len(body)}")
        header = msgspec.json.decode(memoryview(body)[:split], type=_Header)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"This is no inference request ({error}). A plain image goes to /predict."
        ) from None
    if [tensor.name for tensor in header.inputs] != ["image"]:
        raise UsageError("Give exactly one input, named 'image'.")
    (tensor,) = header.inputs
    if tensor.shape[0] > most_images:
        raise HTTPException(413, f"A request holds at most {most_images} images. Split it.")
    binary, declared = memoryview(body)[split:], tensor.parameters.binary_data_size
    if (tensor.data is None) == (declared is None):
        raise UsageError("The input needs either data or the parameter binary_data_size.")
    if len(binary) != (declared or 0):
        raise UsageError(f"{len(binary)} bytes follow the JSON, which declares {declared or 0}.")
    read = _read_files if tensor.datatype == "BYTES" else _read_pixels
    return Inference(read(tensor, binary), header.parameters.top_k, _wanted(header), header.id)


def _wanted(header: _Header) -> dict[str, bool]:
    wanted = {}
    for output in header.outputs or map(_WantedOutput, _OUTPUTS):
        if output.name not in _OUTPUTS:
            raise UsageError(f"The outputs are {', '.join(_OUTPUTS)}, not {output.name[:80]!r}.")
        if output.parameters.classification:
            raise UsageError("There is no classification extension. Use the parameter top_k.")
        binary = output.parameters.binary_data
        wanted[output.name] = header.parameters.binary_data_output if binary is None else binary
    return wanted


def _read_files(tensor: _Input, binary: memoryview) -> Sequence[Upload]:
    count = tensor.shape[0]
    if tensor.shape[1:] not in ([], [1]):
        raise UsageError(f"A BYTES input has the shape [images], not {tensor.shape}.")
    if tensor.data is None:
        files = list(islice(_split_elements(binary), count + 1))
        if len(files) != count:
            raise UsageError(f"The binary data does not hold exactly {count} BYTES elements.")
        return files
    texts = _flatten(tensor.data, tensor.shape, str)
    try:
        return [base64.b64decode(text, validate=True) for text in texts]
    except ValueError:
        raise UsageError("In JSON an image is its file in base64, never a path or URL.") from None


def _split_elements(binary: memoryview) -> Iterator[bytes]:
    while binary:
        end = _PREFIX + int.from_bytes(binary[:_PREFIX], "little")
        if end > len(binary):
            raise UsageError("A BYTES element runs past the end of the binary data.")
        yield bytes(binary[_PREFIX:end])
        binary = binary[end:]


def _read_pixels(tensor: _Input, binary: memoryview) -> Sequence[Upload]:
    shape = tensor.shape
    if shape[3:] != [3]:
        raise UsageError(f"A UINT8 input has the shape [images, height, width, 3], not {shape}.")
    if tensor.data is not None:
        values = _flatten(tensor.data, shape, int)
        if min(values) < 0 or max(values) > 255:
            raise UsageError("UINT8 values are from 0 to 255.")
        binary = memoryview(bytes(values))
    if len(binary) != math.prod(shape):
        raise UsageError(f"The shape {shape} needs {math.prod(shape)} bytes, not {len(binary)}.")
    return list(np.frombuffer(binary, np.uint8).reshape(shape))


def _flatten(data: list[Any], shape: list[int], kind: type) -> list[Any]:
    """Row-major elements of data that is flat, or nested as `shape` says."""
    if len(data) == shape[0] and isinstance(data[0], list):
        for size in shape[1:]:
            if not all(isinstance(row, list) and len(row) == size for row in data):
                raise UsageError(f"The data is not nested as the shape {shape} says.")
            data = list(chain.from_iterable(data))
    if len(data) != math.prod(shape) or set(map(type, data)) != {kind}:
        raise UsageError(
            f"The shape {shape} needs {math.prod(shape)} elements of type {kind.__name__}."
        )
    return data


def build_response(
    model: str, request: Inference, predictions: Sequence[Prediction]
) -> tuple[bytes, bytes]:
    """The JSON, and the binary tensors that follow it, if any."""
    tensors, binary = [], []
    for name, as_binary in request.outputs.items():
        datatype, _, value = _OUTPUTS[name]
        array = np.array([value(prediction) for prediction in predictions], _DTYPES[datatype])
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": array.shape}
        if as_binary:
            binary.append(_to_binary(array))
            tensor["parameters"] = {"binary_data_size": len(binary[-1])}
        else:
            tensor["data"] = array.ravel().tolist()
        tensors.append(tensor)
    header = {"model_name": model, "model_version": MODEL_VERSION, "outputs": tensors}
    if request.id is not None:
        header["id"] = request.id
    return msgspec.json.encode(header), b"".join(binary)


def _to_binary(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    elements = (text.encode() for text in array.flat)
    return b"".join(len(each).to_bytes(_PREFIX, "little") + each for each in elements)
