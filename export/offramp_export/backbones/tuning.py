"""What a source's tuner is given. It needs no framework."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from offramp_calibrate.evidence import Integers
from offramp_export.backbones.imported import Imported
from offramp_export.graph.image_input import Size

Inputs = Callable[[Sequence[int], Size], Iterable[NDArray[Any]]]
"""The network's input for each of some training images, at a size."""


class Tap(NamedTuple):
    """Where a head goes."""

    layer: str
    size: Size


class Schedule(NamedTuple):
    frozen_epochs: int
    epochs: int
    learning_rate: float
    seed: int


class Lesson(NamedTuple):
    taps: Sequence[Tap]
    inputs: Inputs
    labels: Integers
    schedule: Schedule
    checkpoint: Path  # to go on from, if it exists


Tuner = Callable[[str, Size, Lesson], Imported]
"""From a spec and its native size to the network after the lesson."""
