"""--keep-head: the tasks in which the user's own classifier is the reference."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offramp.data.datasets import Dataset
from offramp.errors import DataError, name_some
from offramp_calibrate.evidence import UNKNOWN, Integers
from offramp_calibrate.heads import Trainer
from offramp_calibrate.samples import Picture, class_numbers
from offramp_calibrate.soundness import class_counts
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.classifier import class_names, classifier_cut
from offramp_export.lanes.exits import Exit, Lane
from offramp_export.lanes.features import Features
from offramp_export.plan.task import Labelling, Task

log = logging.getLogger(__name__)

_NEARLY_ALL = 0.99
_PLAUSIBLE = 0.5  # of the way from guessing to no mistake


def kept_classifier(
    dataset: Dataset | None, backbone: Backbone, names: str | os.PathLike[str] | None
) -> Task:
    """Its accuracy is promised if the labels are of its classes, and otherwise its answers."""
    classifier = Exit(Lane.native(backbone), *classifier_cut(backbone))
    known = class_names(backbone, classifier.cut, names)
    classes = known or tuple(map(str, range(classifier.width)))
    if dataset is None:
        return Imitation(dataset, classifier, classes)
    strangers = [name for name in dataset.classes if name not in classes]
    orders = [classes] if not strangers and len(dataset.classes) > 1 else []
    if not known and len(dataset.classes) == len(classes):
        orders.append(tuple(dataset.classes))  # PyTorch and Keras put a folder 10 before a folder 2
    if orders:
        return Matching(dataset, classifier, orders, is_guess=not known)
    log.warning(
        "The labels are not used, as %s, so every changed answer counts against alpha. "
        "To promise its accuracy instead, which is faster, name its outputs with --classes.",
        f"your classifier has no class {name_some(strangers)}" if strangers else "they are all one",
    )
    return Imitation(dataset, classifier, classes)


class Matching(Labelling):
    """To be as accurate as the classifier, on the user's labels."""

    classifier: Exit

    def __init__(
        self, dataset: Dataset, classifier: Exit, orders: Sequence[tuple[str, ...]], is_guess: bool
    ) -> None:
        """`orders` are the names that its outputs may have. The images decide between them."""
        self.dataset, self.classifier, self.classes = dataset, classifier, orders[0]
        self._orders, self._is_guess = orders, is_guess

    def labels(self, pictures: Sequence[Picture], features: Features) -> Integers:
        names = [picture.label for picture in pictures]
        log.info("Classes: %s.", class_counts([name for name in names if name is not None]))
        answers = features.of(self.classifier, pictures).argmax(axis=1)
        self.classes = max(self._orders, key=lambda x: np.sum(answers == class_numbers(names, x)))
        labels = class_numbers(names, self.classes)
        accuracy, chance = np.mean((answers == labels)[labels != UNKNOWN]), 1 / len(self.classes)
        if self._is_guess:
            log.info("Your classifier's outputs are taken to be %s.", name_some(self.classes))
        if accuracy >= _NEARLY_ALL:
            log.warning(
                "Your classifier is right on %.1f%% of these images. If it was trained on them, "
                "they flatter it, and the model will be slower than it need be: give others.",
                100 * accuracy,
            )
        if self._is_guess and accuracy < chance + _PLAUSIBLE * (1 - chance):
            raise DataError(
                f"With its outputs in that order, your classifier is right on "
                f"only {accuracy:.0%} of the images. Give their order with --classes, and check "
                "--preprocess and --fit."
            )
        return labels


class Imitation(Task):
    """To give the classifier's answers, which are the labels."""

    classifier: Exit
    mimics_classifier = True

    def __init__(self, dataset: Dataset | None, classifier: Exit, classes: tuple[str, ...]) -> None:
        self.classifier, self.classes = classifier, classes
        self.dataset = dataset and replace(dataset, labels=[""] * len(dataset.labels))

    def labels(self, pictures: Sequence[Picture], features: Features) -> Integers:
        answers: Integers = features.of(self.classifier, pictures).argmax(axis=1)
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
        logits = features.of(self.classifier, pictures)
        return Trainer(labels, groups, len(self.classes), balanced=False, seed=seed, logits=logits)

    def untestable_classes(self, labels: Integers, groups: Integers) -> list[str]:
        return []

    def check(self, labels: Integers, answers: Integers) -> None:
        """It is as useful as the classifier."""
