"""Where the model goes wrong: classes, pairs of classes and single images."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from offramp.model import Model
from offramp_calibrate.evaluation import class_accuracies
from offramp_calibrate.evidence import UNKNOWN, Floats, Integers, Outcomes, alarms
from offramp_calibrate.floors import gaps_to
from offramp_calibrate.samples import class_numbers


class ClassResult(NamedTuple):
    label: int
    images: int
    accuracy: float
    last_exit_accuracy: float

    @property
    def loss(self) -> float:
        return self.last_exit_accuracy - self.accuracy


class Confusion(NamedTuple):
    label: int
    answer: int
    images: int
    share: float  # of the label's images


class AlarmCurve(NamedTuple):
    """What the last exit would miss of some classes, and raise falsely, at every head start."""

    classes: Sequence[str]
    false_alarms: Floats
    misses: Floats
    own: tuple[float, float]  # the model's two shares as it is


def alarm_curves(
    model: Model, labels: Integers, answers: Integers, last: Outcomes
) -> list[AlarmCurve]:
    """For each floor or, with none, for the weakest class."""
    recalls, scores, curves = (
        class_accuracies(labels, answers),
        last.all_scores(len(model.classes)),
        [],
    )
    weakest = (model.classes[min(recalls, key=recalls.__getitem__)],)
    for names in [floor.classes for floor in model.stages[0].floors] or [weakest]:
        members = class_numbers(names, model.classes)
        caught, false = alarms(members, labels, answers)
        if len(caught) and len(false):
            false_alarms, recall, _ = roc_curve(np.isin(labels, members), -gaps_to(scores, members))
            point = float(false.mean()), float(1 - caught.mean())
            curves.append(AlarmCurve(names, false_alarms, 1 - recall, point))
    return curves


def class_results(labels: Integers, answers: Integers, last_answers: Integers) -> list[ClassResult]:
    """Each class that has images, the least accurate first."""
    sizes, at_last = np.bincount(labels), class_accuracies(labels, last_answers)
    results = [
        ClassResult(label, int(sizes[label]), accuracy, at_last[label])
        for label, accuracy in class_accuracies(labels, answers).items()
    ]
    return sorted(results, key=lambda result: (result.accuracy, -result.images))


def confusions(labels: Integers, answers: Integers) -> list[Confusion]:
    """Each pair of a label and a wrong answer, the commonest first."""
    sizes, wrong = np.bincount(labels).tolist(), _is_mistake(labels, answers)
    pairs = Counter(zip(labels[wrong].tolist(), answers[wrong].tolist(), strict=True))
    found = [Confusion(*pair, count, count / sizes[pair[0]]) for pair, count in pairs.items()]
    return sorted(found, key=lambda confusion: (-confusion.images, -confusion.share))


def mistakes(labels: Integers, answers: Integers, probabilities: Floats) -> list[int]:
    """The rows with a wrong answer, the most confident first."""
    wrong: list[int] = np.flatnonzero(_is_mistake(labels, answers)).tolist()
    return sorted(wrong, key=lambda row: -probabilities[row])


def _is_mistake(labels: Integers, answers: Integers) -> NDArray[np.bool_]:
    """A rejected image has no answer to be wrong."""
    return np.asarray((answers != labels) & (answers != UNKNOWN))
