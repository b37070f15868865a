"""Run an exported early-exit image classifier.

>>> import offramp
>>> offramp.load("model").predict("cell.png").label  # doctest: +SKIP
"""

import os

# ONNX Runtime reads this when it is first imported, and reports home unless it is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from offramp.errors import OfframpError
from offramp.model import Model, load
from offramp.predictions import Prediction

__all__ = ["Model", "OfframpError", "Prediction", "load"]
