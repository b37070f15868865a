"""Turn a Keras or TensorFlow backbone into one ONNX graph. Importing this imports TensorFlow."""

import os

# Each library reads its setting once, when it is first imported.
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it announces itself at any log level
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from offramp_export.backbones.keras_source.converting import convert
from offramp_export.backbones.keras_source.training import tune

__all__ = ["convert", "tune"]
