"""What is learnt and promised: the user's labels, or the answers of the user's classifier."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offramp.data.datasets import Dataset
from offramp.errors import DataError
from offramp_calibrate.evidence import UNKNOWN, Integers
from offramp_calibrate.heads import Trainer
from offramp_calibrate.samples import Picture, class_numbers
from offramp_calibrate.soundness import check_answers, check_classes, class_counts
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.classifier import class_names, classifier_cut
from offramp_export.lanes.exits import Exit, Lane, whole
from offramp_export.lanes.features import Features

log = logging.getLogger(__name__)


class Task(ABC):
    classes: tuple[str, ...]
    dataset: Dataset | None  # to be read
    mimics_classifier: bool

    given: Sequence[Exit] = ()
    """Exits whose output is class scores already. They need no head, and stay as they are."""

    @abstractmethod
    def labels(self, pictures: Sequence[Picture], features: Features) -> Integers: ...

    @abstractmethod
    def trainer(
        self, pictures: Sequence[Picture], labels: Integers, groups: Integers, features: Features,
        seed: int,
    ) -> Trainer: ...  # fmt: skip

    @abstractmethod
    def endings(self, exits: Sequence[Exit]) -> list[Exit]:
        """Those that may end a plan, or be its reference."""

    @abstractmethod
    def completed(self, named: list[Exit]) -> list[Exit]:
        """The plan that the user means by these exits."""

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

    def endings(self, exits: Sequence[Exit]) -> list[Exit]:
        return list(exits)

    def completed(self, named: list[Exit]) -> list[Exit]:
        return named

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


class Imitation(Task):
    """--keep-head: the classifier's answers are the labels, and it is the reference."""

    mimics_classifier = True

    def __init__(
        self, dataset: Dataset | None, backbone: Backbone, names: str | os.PathLike[str] | None
    ) -> None:
        self._classifier = Exit(Lane.native(backbone), *classifier_cut(backbone))
        self.given, self.classes = [self._classifier], class_names(self._classifier.cut, names)
        self.dataset = dataset and replace(dataset, labels=[""] * len(dataset.labels))

    def labels(self, pictures: Sequence[Picture], features: Features) -> Integers:
        answers: Integers = features.of(self._classifier, pictures).argmax(axis=1)
        if len(set(answers)) < 2:
            raise DataError(
                "The classifier gives every image the same answer, so there is nothing to learn. "
                "Check --preprocess, or add more varied images."
            )
        return answers

    def trainer(
        self, pictures: Sequence[Picture], labels: Integers, groups: Integers, features: Features,
        seed: int,
    ) -> Trainer:  # fmt: skip
        logits = features.of(self._classifier, pictures)
        return Trainer(labels, groups, len(self.classes), balanced=False, seed=seed, logits=logits)

    def endings(self, exits: Sequence[Exit]) -> list[Exit]:
        return [self._classifier]  # only it knows the classes that the images never showed

    def completed(self, named: list[Exit]) -> list[Exit]:
        is_last = named[-1] == whole(self._classifier.lane, named[-1].pooling)
        return [*named[: -1 if is_last else None], self._classifier]

    def untestable_classes(self, labels: Integers, groups: Integers) -> list[str]:
        return []

    def check(self, labels: Integers, answers: Integers) -> None:
        """It is as useful as the classifier."""
