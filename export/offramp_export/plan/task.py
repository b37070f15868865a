"""What is learnt and promised: the user's labels. `keeping.py` has the other tasks."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from offramp.data.datasets import Dataset
from offramp.errors import DataError
from offramp_calibrate.evidence import UNKNOWN, Integers
from offramp_calibrate.heads import Trainer
from offramp_calibrate.samples import Picture, class_numbers
from offramp_calibrate.soundness import check_answers, check_classes, class_counts
from offramp_export.lanes.exits import Exit, whole
from offramp_export.lanes.features import Features

log = logging.getLogger(__name__)


class Task(ABC):
    classes: tuple[str, ...]
    dataset: Dataset | None  # to be read
    mimics_classifier: bool

    classifier: Exit | None = None
    """The user's own, if it is kept. It is the reference, and ends every plan."""

    @abstractmethod
    def labels(self, pictures: Sequence[Picture], features: Features) -> Integers: ...

    @abstractmethod
    def trainer(
        self, pictures: Sequence[Picture], labels: Integers, groups: Integers, features: Features,
        seed: int,
    ) -> Trainer: ...  # fmt: skip

    def endings(self, exits: Sequence[Exit]) -> list[Exit]:
        """Those that may end a plan, or be its reference.

        A kept classifier alone knows the classes that the images never showed.
        """
        return [self.classifier] if self.classifier else list(exits)

    def completed(self, named: list[Exit]) -> list[Exit]:
        """The plan that the user means by these exits."""
        if not self.classifier:
            return named
        is_last = named[-1] == whole(self.classifier.lane, named[-1].pooling)
        return [*named[: -1 if is_last else None], self.classifier]

    @abstractmethod
    def untestable_classes(self, labels: Integers, groups: Integers) -> list[str]:
        """Those whose promised accuracy cannot be estimated. It raises if no other is left."""

    @abstractmethod
    def check(self, labels: Integers, answers: Integers) -> None:
        """Say if a model that gives these answers out of fold is of little use, or refuse it."""


class Labelling(Task):
    mimics_classifier = False

    def __init__(self, dataset: Dataset) -> None:
        check_classes(dataset.labels)
        self.dataset, self.classes = dataset, tuple(dataset.classes)

    def labels(self, pictures: Sequence[Picture], features: Features) -> Integers:
        labels = [picture.label for picture in pictures if picture.label is not None]
        if lost := sorted(set(self.classes) - set(labels)):
            raise DataError(f"No image of the class {lost[0]!r} could be used.")
        log.info("Classes: %s.", class_counts(labels))
        check_classes(labels)
        return class_numbers([picture.label for picture in pictures], self.classes)

    def trainer(
        self, pictures: Sequence[Picture], labels: Integers, groups: Integers, features: Features,
        seed: int,
    ) -> Trainer:  # fmt: skip
        return Trainer(labels, groups, len(self.classes), balanced=True, seed=seed)

    def untestable_classes(self, labels: Integers, groups: Integers) -> list[str]:
        """A class with one group is never in a head's training when that group is left out."""
        known = labels != UNKNOWN
        sources = np.bincount(np.unique([labels[known], groups[known]], axis=1)[0])
        if np.count_nonzero(sources > 1) < 2:
            raise DataError(
                "No exit can be tested: fewer than two classes have images from two sources. The "
                "rest are near-duplicates or share a group. Add images of other objects or scenes."
            )
        return [self.classes[label] for label in np.flatnonzero(sources == 1)]

    def check(self, labels: Integers, answers: Integers) -> None:
        check_answers(labels, answers, self.classes)
