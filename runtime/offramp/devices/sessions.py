"""ONNX Runtime sessions, tuned to run one after another."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any

from offramp.devices.choosing import Device
from offramp.devices.cuda.availability import PROVIDER, require_cuda
from offramp.errors import DeviceError
from offramp.extras import needs_extra
from offramp.format.folder import WEIGHTS, StageGraph

type Session = Any  # onnxruntime.InferenceSession, which is imported only when needed
type Graph = Path | bytes | StageGraph

_BATCH_AXIS = "batch"  # its name in every stage
_CPU = "CPUExecutionProvider"
_CHANNELS_LAST = "com.ms.internal.nhwc"  # the domain that ONNX Runtime moves such operators to
_CUDA_OPTIONS = {
    "prefer_nhwc": "1",  # the layout that tensor cores work in
    "arena_extend_strategy": "kSameAsRequested",  # every session has an arena of its own
    "use_ep_level_unified_stream": "1",  # runs that are not waited for still keep their order
}

_open_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def open_session(
    graph: Graph, device: Device, *, batch: int | None = None, capture: bool = False
) -> Session:
    """`batch` fixes the batch size. With `capture`, the first run records a CUDA graph."""
    with needs_extra("cpu"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.log_severity_level = 4  # failures arrive as exceptions
    # Otherwise each stage's idle workers spin against the next stage's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Smaller parcels of work, so that a thread that wakes late holds nobody up.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    if isinstance(graph, StageGraph):
        graph, weights = graph
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [weights], [len(weights)])
    if batch:
        options.add_free_dimension_override_by_name(_BATCH_AXIS, batch)

    if device.kind == "cpu":
        return _open(graph, options, _CPU, {})

    require_cuda()  # a Device may have come from another process
    options.intra_op_num_threads = 1  # or each of dozens of sessions keeps an idle pool
    # Each of these would leave unused blocks in the session's arena.
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings = _CUDA_OPTIONS | {"enable_cuda_graph": str(int(capture))}
    settings |= {"use_tf32": "0"} if device.exact else {}
    # A fused bias saves a quarter of a large batch's time, but cuDNN then compiles kernels for each
    # shape, which takes seconds. Only full batches come often enough to repay that.
    if batch == 1 or batch != device.batch_size or not device.compiles:
        return _open(graph, options, PROVIDER, settings)
    session = _open(graph, options, PROVIDER, settings | {"fuse_conv_bias": "1"})
    # With a fused bias, a convolution that stayed channels first adds its output's old contents.
    # Version 1.24 may leave it out of this list, and the known answer then stops the load.
    if any("Conv" in x.op_type and x.domain != _CHANNELS_LAST for x in _nodes(session, PROVIDER)):
        del session
        return _open(graph, options, PROVIDER, settings)
    return session


def operators_on_cpu(session: Session) -> list[str]:
    """Of a CUDA session."""
    return sorted({node.op_type for node in _nodes(session, _CPU)})


def _open(graph: Path | bytes, options: Any, provider: str, settings: dict[str, str]) -> Session:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        graph, options, providers=[(provider, settings)], enable_fallback=False
    )
    if provider not in session.get_providers():  # enable_fallback does not cover this
        raise DeviceError("ONNX Runtime could not start CUDA. Check nvidia-smi, or use the CPU.")
    _open_sessions.add(session)
    return session


def _nodes(session: Session, provider: str) -> list[Any]:
    parts = session.get_provider_graph_assignment_info()
    return [node for part in parts if part.ep_name == provider for node in part.get_nodes()]


def _abandon_sessions() -> None:
    """Destroying a session joins its threads, which a forked child does not have: never do it."""
    for session in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
