"""Settle which value is white in images of more than 8 bits, from all of them together."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from offramp.errors import DataError, ImageError
from offramp.images.decoding import workers
from offramp.images.depth import White, white_for
from offramp.images.reading import read_deep

log = logging.getLogger(__name__)

_STRAY_SHARE = 0.02  # of the files, which may be glitched or from another camera
_FEWEST_WITH_A_STRAY, _DARK = 10, 1 / 16


def settle_white(paths: Sequence[Path], threads: int) -> White:
    with workers(threads, "offramp-white") as pool:
        found = {x: peak for x, peak in zip(paths, pool.map(_peak, paths), strict=True) if peak}
    if not found:
        return "unknown"
    peaks, are_floats = np.array(list(found.values())).T
    strays = math.ceil(_STRAY_SHARE * len(peaks)) if len(peaks) >= _FEWEST_WITH_A_STRAY else 0
    white = white_for(float(np.sort(peaks)[-1 - strays]), bool(are_floats.any()))
    if np.median(peaks) < _DARK * white:
        raise DataError(
            f"Some images reach {peaks.max():g}, but most stay under {np.median(peaks):g}, and "
            "would be nearly black. Say which value is white with --white."
        )
    log.info("In the %d images of more than 8 bits, white is taken to be %g.", len(found), white)
    for rows, result in ((peaks > white, "clipped"), (peaks < _DARK * white, "nearly black")):
        if count := np.count_nonzero(rows):
            log.warning(
                "That leaves %d of them %s, such as %s. If it is wrong, give --white.",
                *(count, result, list(found)[rows.argmax()]),
            )
    return float(white)


def _peak(path: Path) -> tuple[float, bool] | None:
    try:
        deep = read_deep(path)
    except ImageError:  # it is reported when the images are read
        return None
    return (deep.peak, deep.is_float) if deep else None
