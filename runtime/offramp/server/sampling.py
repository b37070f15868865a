"""--audit: a sample of the traffic goes through every stage, while the server has nothing to do."""

import logging
import random
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.auditing import Sighting, audit, sight
from offramp.errors import UsageError
from offramp.model import Model

logger = logging.getLogger(__name__)

WINDOW = 1000  # images that an audit is of
_BACKLOG = 64  # a server that is never idle keeps only the latest


class Sampler:
    def __init__(self, model: Model, share: float) -> None:
        if not (usual := model.stages[0].usual):
            raise UsageError("--audit needs a newer model. Run `offramp calibrate` on it once.")
        self._model, self._usual, self._share = model, usual, share
        self._backlog: deque[NDArray[np.uint8]] = deque(maxlen=_BACKLOG)
        self._sightings: deque[Sighting] = deque(maxlen=WINDOW)

    def offer(self, pixels: NDArray[np.uint8]) -> None:
        if random.random() < self._share:
            self._backlog.append(pixels.copy())  # it may be a view of a whole request

    def step(self) -> bool:
        """Audit one image, if any is waiting."""
        if not self._backlog:
            return False
        try:
            self._sightings.extend(list(sight(self._model, [self._backlog.pop()])))
        except Exception as error:  # the thread that calls this also answers requests
            logger.error("An audit failed.", exc_info=error)
        return True

    def result(self) -> dict[str, Any] | None:
        """It may be called from another thread."""
        sightings = list(self._sightings.copy())
        return audit(self._model.stages[0], self._usual, sightings) if sightings else None
