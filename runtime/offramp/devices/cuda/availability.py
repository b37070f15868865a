"""Whether CUDA works here and, if not, why."""

import io
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offramp.devices.cuda.small_graphs import FLOAT, OUTPUT, small_graph
from offramp.devices.cuda.workers import gpu_workers
from offramp.errors import DeviceError
from offramp.extras import needs_extra

PROVIDER = "CUDAExecutionProvider"

_WHEELS = ("onnxruntime", "onnxruntime_gpu")
_INSTALL = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
_REINSTALL = f"Run: pip uninstall onnxruntime onnxruntime-gpu && {_INSTALL}"
_CHECK_THE_CARD = (
    "Check that nvidia-smi shows a GPU. From version 1.27, onnxruntime-gpu needs CUDA 13, so "
    "driver 580 or newer and a card no older than Turing (T4, RTX 20). With an older one, run: "
    "pip install 'onnxruntime-gpu[cuda,cudnn]<1.26'"
)


class Obstacle(NamedTuple):
    cause: str
    remedy: str
    is_fault: bool = True  # false where nothing suggests that a GPU was meant to be used


def require_cuda() -> None:
    if obstacle := find_obstacle():
        raise DeviceError(f"CUDA cannot be used: {obstacle.cause}.\n{obstacle.remedy}")


@cache
def find_obstacle() -> Obstacle | None:
    """What stands in CUDA's way. This also loads NVIDIA's libraries, which sessions need."""
    with needs_extra("cuda"):
        import onnxruntime

    packages = Path(onnxruntime.__file__).parents[1]
    if all(any(packages.glob(f"{wheel}-*.dist-info")) for wheel in _WHEELS):
        cause = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
        return Obstacle(cause, _REINSTALL)
    if PROVIDER not in onnxruntime.get_available_providers():
        return Obstacle("this ONNX Runtime is built without CUDA", _REINSTALL, is_fault=False)

    with redirect_stdout(io.StringIO()) as printed:  # its only report of a failure
        onnxruntime.preload_dlls()
    for line in printed.getvalue().splitlines():
        if line.startswith("Failed to load"):
            return Obstacle(f"one of NVIDIA's libraries is missing ({line})", f"Run: {_INSTALL}")

    try:
        gpu_workers().open(_convolve)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return Obstacle(
            f"a trial convolution failed ({' '.join(str(error).split())})",
            _CHECK_THE_CARD,
        )
    return None


def _convolve() -> None:
    """Only a convolution shows that the driver, the card and cuDNN all work."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    inputs = {"image": FLOAT, "kernel": FLOAT}
    graph = small_graph([("Conv", [*inputs], OUTPUT)], inputs, FLOAT)
    session = onnxruntime.InferenceSession(graph, options, [PROVIDER], enable_fallback=False)
    if PROVIDER not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not start its CUDA provider")
    ones = np.ones((1, 8, 3, 3), np.float32)
    session.run(None, {"image": ones, "kernel": ones})
