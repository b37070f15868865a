"""Run an exported early-exit image classifier.

>>> import offramp
>>> offramp.load("model").predict("cell.png").label  # doctest: +SKIP
"""

import importlib
import os
from typing import Any

# ONNX Runtime reads this when it is first imported, and reports home unless it is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from offramp.errors import OfframpError
from offramp.model import Model, load
from offramp.predictions import Prediction

__all__ = ["Model", "OfframpError", "Prediction", "evaluate", "load"]


def evaluate(
    model: Model | str | os.PathLike[str], data: str | os.PathLike[str], **options: Any
) -> dict[str, Any]:
    """What `offramp evaluate --json` prints. `options` are `include`, and those of `load`."""
    # Imported only now, since it builds on this package.
    evaluation = importlib.import_module("offramp_calibrate.evaluation")
    summary: dict[str, Any] = evaluation.evaluate_data(model, data, **options).summary()
    return summary
