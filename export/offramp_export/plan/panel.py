"""A set of images on which exits are scored, out of fold."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offramp.progress import track
from offramp_calibrate.classifiers import LS_SVM
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers
from offramp_calibrate.floors import Guard
from offramp_calibrate.heads import PENALTIES, SCREENING_PENALTY
from offramp_export.lanes.exits import Exit
from offramp_export.plan.job import Job
from offramp_export.plan.split import Split

_STANDARD_ERRORS = 2


class Scored(NamedTuple):
    scores: Floats
    penalty: float
    accuracy: float  # the mean of overall and macro
    misfit: float

    @property
    def answers(self) -> Integers:
        return np.asarray(self.scores.argmax(axis=1))


Scores = Mapping[Exit, Scored]


class Panel:
    def __init__(self, job: Job, split: Split) -> None:
        """`split` is the job's, or a sample of it."""
        self.job, self.split, self.trainer = job, split, job.trainer(split)
        self.counted = split.counted

    def score(self, head: str, penalties: Mapping[Exit, Sequence[float]]) -> dict[Exit, Scored]:
        """Score each exit at the best of its penalties."""
        self.job.features.extract(penalties, self.split.pictures)
        exits = track(penalties, "Scoring exits", len(penalties))
        return {exit: self._score(exit, head, penalties[exit]) for exit in exits}

    def screen(self, exits: Iterable[Exit]) -> dict[Exit, Scored]:
        """With the quickest head, at one penalty."""
        return self.score(LS_SVM, dict.fromkeys(exits, (SCREENING_PENALTY,)))

    def tune(self, screened: Scores) -> dict[Exit, Scored]:
        """Screened exits at their best penalty."""
        others = [penalty for penalty in PENALTIES if penalty != SCREENING_PENALTY]
        tried = self.score(LS_SVM, dict.fromkeys(screened, others))
        return {x: min(screened[x], tried[x], key=lambda each: each.misfit) for x in screened}

    def is_plainly_worse(self, one: Scored, other: Scored) -> bool:
        """Whether one exit is less accurate than another by more than these images' luck."""
        labels = self.split.labels[self.counted]
        right = [(each.answers == labels)[labels != UNKNOWN] for each in (one, other)]
        error = np.sqrt(np.count_nonzero(right[0] != right[1])) / len(right[0])
        return bool(other.accuracy - one.accuracy > _STANDARD_ERRORS * error)

    def gain(self, answers: Integers, baseline: Integers) -> float:
        """The accuracy of some answers, less that of others."""
        labels = self.split.labels[self.counted]
        return float(np.mean((1.0 * (answers == labels) - (baseline == labels))[labels != UNKNOWN]))

    def guards(self) -> list[Guard]:
        """The job's floors on these images, of which they may miss as large a share as of all."""
        job, labels, guards = self.job, self.split.labels[self.counted], []
        for members, votes, allowed in job.guards:
            if (own := np.isin(labels, members)).any():
                guards.append(Guard(members, 1.0 * own, int(allowed * own.sum() / votes.sum())))
        return guards

    def evidence(self, reference: Scored) -> Evidence:
        """With the reference as its only exit."""
        images = self.split.labels[self.counted], self.split.groups[self.counted]
        evidence = Evidence.of_reference(*images, reference.scores, self.job.task.mimics_classifier)
        return replace(evidence, altered=self.split.are_altered)

    def _score(self, exit: Exit, head: str, penalties: Sequence[float]) -> Scored:
        features, trainer = self.job.features.of(exit, self.split.pictures), self.trainer
        tested = self.counted[trainer.labels[self.counted] != UNKNOWN]
        fits = [features] if exit.is_classifier else trainer.out_of_fold(features, head, penalties)
        tried = ((trainer.misfit(s, tested), p, s) for p, s in zip(penalties, fits, strict=False))
        misfit, penalty, scores = min(tried, key=lambda fit: fit[0])
        labels, answers = trainer.labels[tested], scores[tested].argmax(axis=1)
        accuracy = (np.mean(answers == labels) + macro_accuracy(labels, answers)) / 2
        return Scored(scores[self.counted], penalty, float(accuracy), misfit)
