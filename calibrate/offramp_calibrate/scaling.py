"""What is done to pooled features before a head sees them."""

from typing import NamedTuple

import numpy as np

from offramp_calibrate.evidence import Floats

SCALINGS = ("standard-l2", "standard", "l2", "none")
LINEAR = "linear"  # for learning logits, which are linear in the averages themselves
_SCALE_FLOOR = 0.05  # of the mean deviation, so that a nearly dead channel is not blown up
_LINEAR_LENGTH = 3  # logits are less noisy than labels, so the same penalty must weigh less


class Scaling(NamedTuple):
    """Undo the pooling's square root if asked, standardise, and L2-normalise if asked."""

    mean: Floats
    factor: Floats
    normalises: bool = True
    squares: bool = False

    @classmethod
    def of(cls, features: Floats, name: str = SCALINGS[0]) -> Scaling:
        ones = np.ones_like(features[0])
        if name == LINEAR:
            averages = features * np.abs(features)
            length = np.sqrt(averages.var(axis=0).sum()) or 1
            return cls(averages.mean(axis=0), ones * _LINEAR_LENGTH / length, False, True)
        if "standard" not in name:
            return cls(0 * ones, ones, "l2" in name)
        deviation = features.std(axis=0)
        floor = _SCALE_FLOOR * deviation.mean() or 1
        return cls(features.mean(axis=0), 1 / np.hypot(deviation, floor), "l2" in name)

    def apply(self, features: Floats) -> Floats:
        scaled = (features * np.abs(features) if self.squares else features) - self.mean
        scaled *= self.factor
        if self.normalises:
            scaled /= np.sqrt(np.einsum("ij,ij->i", scaled, scaled)).clip(1e-6)[:, np.newaxis]
        return scaled
