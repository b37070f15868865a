"""Turn a Keras or TensorFlow backbone into one ONNX graph. Importing this imports TensorFlow."""

import os
from contextlib import suppress

# Each library reads its setting once, when it is first imported.
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it announces itself at any log level
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# TensorFlow's graph optimiser opens even a hidden GPU, and would reserve all its memory.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")

import tensorflow as tf

# The card is for timing stages. A program that has already used it in TensorFlow keeps it.
with suppress(RuntimeError):
    tf.config.set_visible_devices([], "GPU")

from offramp_export.backbones.keras_source.converting import convert
from offramp_export.backbones.keras_source.training import tune

__all__ = ["convert", "tune"]
