"""A set of images on which exits are scored, out of fold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from offramp.errors import DataError
from offramp.progress import track
from offramp_calibrate.evaluation import macro_accuracy
from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers
from offramp_calibrate.heads import Trainer
from offramp_export.lanes.exits import Exit
from offramp_export.plan.jobs import Job
from offramp_export.plan.relatives import find_relatives


class Scored(NamedTuple):
    scores: Floats
    penalty: float
    accuracy: float  # the mean of overall and macro
    misfit: float


class Panel:
    def __init__(self, job: Job, rows: Sequence[int], exits: Iterable[Exit]) -> None:
        """Some of the job's images. `exits` are extracted in the same pass that finds groups."""
        extractor, options, labels = job.extractor, job.options, job.labels[list(rows)]
        pictures = [job.pictures[row] for row in rows]
        self.extractor, self.pictures, self._options = extractor, pictures, options
        groups, self.classes, self.are_altered = find_relatives(extractor, pictures, labels, exits)
        if not job.classifier:
            _check_testable(labels, groups)
        logits = extractor.read(job.classifier, pictures) if job.classifier else None
        self.trainer = Trainer(
            labels, groups, len(job.classes), not options.keep_head, options.seed, logits=logits
        )
        # The heads have as good as seen an unlabelled near-duplicate of a labelled image.
        counted = (labels != UNKNOWN) | ~np.isin(groups, groups[labels != UNKNOWN])
        # Scores on the images of fine-tuning, and on their like, are far too confident.
        tuned = [picture.hash in job.tuned_on for picture in pictures]
        counted &= ~np.isin(groups, groups[tuned])
        self.counted = np.flatnonzero(counted)

    def score(self, head: str, penalties: dict[Exit, Sequence[float]]) -> dict[Exit, Scored]:
        """Score each exit at the best of its penalties."""
        self.extractor.extract(penalties, self.pictures)
        exits = track(penalties, "Scoring exits", len(penalties))
        return {exit: self._score(exit, head, penalties[exit]) for exit in exits}

    def evidence(self, reference: Scored) -> Evidence:
        """With the reference as its only exit."""
        labels, groups = self.trainer.labels[self.counted], self.trainer.groups[self.counted]
        evidence = Evidence.of_reference(labels, groups, reference.scores, self._options.keep_head)
        return replace(evidence, altered=self.are_altered)

    def _score(self, exit: Exit, head: str, penalties: Sequence[float]) -> Scored:
        features, trainer = self.extractor.read(exit, self.pictures), self.trainer
        tested = self.counted[trainer.labels[self.counted] != UNKNOWN]
        is_classifier = exit.cut.gives != "features"
        fits = [features] if is_classifier else trainer.out_of_fold(features, head, penalties)
        tried = ((trainer.misfit(s, tested), p, s) for p, s in zip(penalties, fits, strict=False))
        misfit, penalty, scores = min(tried, key=lambda fit: fit[0])
        labels, answers = trainer.labels[tested], scores[tested].argmax(axis=1)
        accuracy = (np.mean(answers == labels) + macro_accuracy(labels, answers)) / 2
        return Scored(scores[self.counted], penalty, float(accuracy), misfit)


def _check_testable(labels: Integers, groups: Integers) -> None:
    """A class with one group is never in a head's training when that group is left out."""
    classes = np.unique(labels[labels != UNKNOWN])
    if sum(len(set(groups[labels == label])) > 1 for label in classes) < 2:
        raise DataError(
            "No exit can be tested: fewer than two classes have images from two sources. The rest "
            "are near-duplicates or share a group. Add images of other objects or scenes."
        )


def screening_rows(labels: Integers, most: int, seed: int) -> list[int]:
    """About `most` labelled rows, as even over the classes as can be, and as many unlabelled."""
    order = np.random.default_rng(seed).permutation(len(labels))
    ranks = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = order[labels[order] == label]
        ranks[members] = range(len(members))
    labelled = np.sort(ranks[labels != UNKNOWN])
    each = max(4, labelled[most]) if len(labelled) > most else len(labels)
    return list(np.flatnonzero(ranks < np.where(labels == UNKNOWN, most, each)).tolist())
