"""Two ways to sum a picture up in 256 bits, of which few change when it is saved again."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from offramp_calibrate.evidence import Floats, Mask

BITS = 256
SAME_FRAME = 0.3  # of the usual distance between sketches

_UNRELATED_RANK, _STANDS_OUT, _ALL_BUT_SAME = 5, 0.5, 0.08
_SIDE, _ROWS = 48, 1024
# The longest waves, from long to short. Those along an axis mostly come from the picture's edges.
_WAVES = np.array(
    sorted(
        ((y, x) for y in range(-15, 16) for x in range(1, 16) if y),
        key=lambda wave: (np.hypot(*wave), wave),
    )[: BITS + 1]
).T

Sketches = NDArray[np.uint8]
"""Images × packed bits."""


def outline_of(grey: Image.Image) -> bytes:
    """Where the picture gets brighter to the right. It shows the picture, so it is never stored."""
    small = np.asarray(grey.resize((17, 16), Image.Resampling.BOX))
    return np.packbits(small[:, 1:] > small[:, :-1]).tobytes()


def signature_of(grey: Image.Image) -> bytes:
    """Which of each two neighbouring waves in the picture's spectrum is the stronger.

    What a picture shows lies in the waves' phases, and those are left out: noise with the same
    strengths has the same signature.
    """
    small = np.asarray(grey.convert("F").resize((_SIDE, _SIDE), Image.Resampling.BOX))
    strengths = np.abs(np.fft.rfft2(small)[*_WAVES])
    return np.packbits(strengths[1:] > strengths[:-1]).tobytes()


def stacked(sketches: Iterable[bytes]) -> Sketches:
    return np.frombuffer(b"".join(sketches), np.uint8).reshape(-1, BITS // 8)


def unit_vectors(sketches: Sketches) -> Floats:
    return np.asarray((2 * np.unpackbits(sketches, axis=1).astype(np.float32) - 1) / BITS**0.5)


def are_among(sketches: Sketches, known: Sketches) -> Mask:
    """Which pictures are known ones that were saved again, resized or slightly changed.

    The nearest known one must stand out from the next few, as parts on a belt all look alike, or
    else be all but the same.
    """
    found, others = np.zeros(len(sketches), bool), unit_vectors(known).T
    ranks = [0, min(_UNRELATED_RANK, len(known) // 2)]
    for start in range(0, len(sketches) if len(known) else 0, _ROWS):
        distances = 1 - unit_vectors(sketches[start : start + _ROWS]) @ others
        nearest, unrelated = np.partition(distances, ranks)[:, ranks].T
        limits = np.maximum(_STANDS_OUT * unrelated, _ALL_BUT_SAME * distances.mean(axis=1))
        found[start : start + _ROWS] = nearest < limits
    return found
