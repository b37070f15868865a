"""The Open Inference Protocol v2 over REST, with the binary tensor extension. No I/O here."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException

from offramp.errors import UsageError
from offramp.predictions import Prediction
from offramp.server.batching import Upload
from offramp.server.tensors import PREFIX, read_files, read_pixels

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
MODEL_VERSION = "1"
_MOST_OBJECTS = 1000  # in a request's JSON, each of which takes far more memory than text
_LONGEST_ID = 4096  # the reply repeats it
_NULL = msgspec.Raw(b"null")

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


class _Parameterised(msgspec.Struct, kw_only=True):
    parameters: _Parameters | None = None

    @property
    def given(self) -> _Parameters:
        return self.parameters or _Parameters()


class _Input(_Parameterised):
    name: str
    shape: msgspec.Raw
    datatype: Literal["BYTES", "UINT8"]
    data: msgspec.Raw = _NULL


class _WantedOutput(_Parameterised):
    name: str


class _Header(_Parameterised):
    inputs: list[_Input]
    id: Annotated[str, msgspec.Meta(max_length=_LONGEST_ID)] | None = None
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
        "platform": "onnx_onnxv1",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [
            {"name": key, "datatype": output.datatype, "shape": [-1] * output.dimensions}
            for key, output in _OUTPUTS.items()
        ],
    }


def model_config(name: str) -> dict[str, Any]:
    """The same in the form of Triton's configuration, which its perf_analyzer asks for."""
    metadata = model_metadata(name)

    def described(tensor: dict[str, Any]) -> dict[str, Any]:
        datatype = tensor["datatype"].replace("BYTES", "STRING")
        return {"name": tensor["name"], "data_type": f"TYPE_{datatype}", "dims": tensor["shape"]}

    tensors = {key: list(map(described, metadata[f"{key}s"])) for key in ("input", "output")}
    return {"name": name, "platform": metadata["platform"], "max_batch_size": 0, **tensors}


def parse_request(body: bytes, json_length: str | None, most_images: int) -> Inference:
    """`json_length` is the header that splits the body."""
    try:
        split = len(body) if json_length is None else int(json_length)
        if not 0 <= split <= len(body):
            raise ValueError(f"{JSON_LENGTH_HEADER} must be from 0 to {len(body)}")
        if body and not split and not body.startswith(b"{"):  # Triton's raw binary request
            return Inference([body], 1, dict.fromkeys(_OUTPUTS, True), None)
        split = split or len(body)
        if body.count(b"{", 0, split) > _MOST_OBJECTS:
            raise ValueError(f"it has more than {_MOST_OBJECTS} objects")
        header = msgspec.json.decode(memoryview(body)[:split], type=_Header)
        if [tensor.name for tensor in header.inputs] != ["image"]:
            raise ValueError("give exactly one input, named 'image'")
        (tensor,) = header.inputs
        shape = _shape_of(tensor)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(
            f"This is no inference request ({error}). A plain image goes to /predict."
        ) from None
    if shape[0] > most_images:
        raise HTTPException(413, f"A request holds at most {most_images} images. Split it.")
    binary, declared = memoryview(body)[split:], tensor.given.binary_data_size
    if (tensor.data == _NULL) == (declared is None):
        raise UsageError("The input needs either data or the parameter binary_data_size.")
    if len(binary) != (declared or 0):
        raise UsageError(f"{len(binary)} bytes follow the JSON, which declares {declared or 0}.")
    read = read_files if tensor.datatype == "BYTES" else read_pixels
    images = read(shape, bytes(tensor.data) if declared is None else binary)
    return Inference(images, header.given.top_k, _wanted(header), header.id)


def _shape_of(tensor: _Input) -> list[int]:
    with suppress(msgspec.DecodeError):
        is_short = bytes(tensor.shape).count(b",") < 4
        if is_short and (shape := msgspec.json.decode(tensor.shape, type=list[Size])):
            return shape
    raise ValueError("a shape is one to four positive numbers")


def _wanted(header: _Header) -> dict[str, bool]:
    wanted = {}
    for output in header.outputs or map(_WantedOutput, _OUTPUTS):
        if output.name not in _OUTPUTS:
            raise UsageError(f"The outputs are {', '.join(_OUTPUTS)}, not {output.name[:80]!r}.")
        if output.given.classification:
            raise UsageError("There is no classification extension. Use the parameter top_k.")
        binary = output.given.binary_data
        wanted[output.name] = header.given.binary_data_output if binary is None else binary
    return wanted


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
    return b"".join(len(each).to_bytes(PREFIX, "little") + each for each in elements)
