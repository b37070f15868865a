"""What a caller gets for an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.format.metadata import StageInfo


@dataclass(frozen=True, slots=True)
class Prediction:
    """An answer. A rejected image has a `reason` instead, and an unreadable one an `error`."""

    label: str | None = None
    probability: float | None = None  # that the label is right; it means the same at every exit
    exit: int | None = None  # from 1
    top_k: tuple[tuple[str, float], ...] = ()  # labels and probabilities, likeliest first
    error: str | None = None
    reason: str | None = None

    def as_dict(self) -> dict[str, Any]:
        if self.error is not None:
            return {"error": self.error}
        fields = {"label": self.label, "probability": self.probability, "exit": self.exit}
        if self.reason is not None:
            fields["reason"] = self.reason
        ranked = [{"label": label, "probability": value} for label, value in self.top_k]
        return {**fields, "top_k": ranked} if ranked else fields


def rejection_reason(last: StageInfo) -> str:
    return "no exit is confident" if last.reject_share is None else "unlike every known class"


def leaned(
    scores: NDArray[np.float32], confidence: NDArray[np.float32], leans: Sequence[float]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The scores that decide, and their confidence.

    A floor on recall gives some classes a head start. The confidence is then the new margin.
    """
    if not leans:
        return scores, confidence
    scores = scores + np.array(leans, np.float32)
    second, best = np.partition(scores, -2)[:, -2:].T
    return scores, best - second


def softmax(scores: NDArray[np.floating], temperature: float) -> NDArray[np.floating]:
    """Probabilities over the last axis."""
    weights: NDArray[np.floating] = np.exp((scores - scores.max(-1, keepdims=True)) / temperature)
    weights /= weights.sum(-1, keepdims=True)
    return weights
