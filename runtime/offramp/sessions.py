"""ONNX Runtime sessions, tuned to run one after another."""

import ctypes
import os
import weakref
from pathlib import Path
from typing import Any, TypeAlias

from offramp.devices import Device
from offramp.extras import needs_extra

Session: TypeAlias = Any  # onnxruntime.InferenceSession, which is imported only when needed

_open_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def open_session(graph: Path | bytes, device: Device) -> Session:
    with needs_extra("cpu"):
        import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = device.threads
    options.log_severity_level = 4  # failures arrive as exceptions
    # Otherwise each stage's idle workers spin against the next stage's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Smaller parcels of work, so that a thread that wakes late holds nobody up.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    session = onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    _open_sessions.add(session)
    return session


def _abandon_sessions() -> None:
    """Destroying a session joins its threads, which a forked child does not have: never do it."""
    for session in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
