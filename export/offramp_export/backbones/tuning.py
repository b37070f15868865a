"""What a source's tuner is given. It needs no framework."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from offramp_calibrate.evidence import Integers
from offramp_export.backbones.imported import Imported
from offramp_export.cache import Entry
from offramp_export.graph.image_input import Size

_CHECKPOINT = "checkpoint.npz"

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


class Checkpoint(NamedTuple):
    """The state of training after its latest epoch, kept in the cache."""

    entry: Entry

    def find(self) -> Path | None:
        """A kill may leave two. Either will do, since training repeats exactly."""
        return next(iter(self.entry.files(_CHECKPOINT)), None)

    def save(self, write: Callable[[Path], object]) -> None:
        self.clear(keeping=self.entry.add(_CHECKPOINT, write))

    def clear(self, keeping: Path | None = None) -> None:
        for path in set(self.entry.files(_CHECKPOINT)) - {keeping}:
            path.unlink(missing_ok=True)


class Lesson(NamedTuple):
    taps: Sequence[Tap]
    inputs: Inputs
    labels: Integers
    schedule: Schedule
    checkpoint: Checkpoint


Tuner = Callable[[str, Size, Lesson], Imported]
"""From a spec and its native size to the network after the lesson."""
