"""Which of an export's images are related, found once, and every division of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offramp_calibrate.copies import find_originals
from offramp_calibrate.duplicates import find_groups, likely_classes
from offramp_calibrate.evidence import UNKNOWN, Floats, Integers, Mask
from offramp_calibrate.heads import deal_folds
from offramp_calibrate.samples import Picture, outlines_of
from offramp_calibrate.scaling import Scaling
from offramp_export.backbones.cuts import evenly_spaced
from offramp_export.lanes.exits import Exit, Lane
from offramp_export.lanes.features import Features
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.passes import quarter_turns
from offramp_export.plan.candidates import smaller_sizes

_LIKENESS_DEPTH = 0.7  # deep enough to ignore a shift, shallow enough to tell two cats apart
_TURNED_SIDE = 64  # four passes at this size cost a third of one at 224
_TURNED_GROUPS = 0.75  # chance likenesses never leave so few of the groups


@dataclass(frozen=True)
class Split:
    """Related images share a group, and no division ever parts one."""

    pictures: Sequence[Picture]  # the labelled ones first
    labels: Integers
    groups: Integers
    likely_classes: Integers  # each image's label, or a guess at it
    tuned_on: Mask  # the groups that fine-tuning saw, whose scores are far too confident
    are_altered: bool = False  # whether the images are largely copies that were made for training

    @classmethod
    def unrelated(cls, pictures: Sequence[Picture], labels: Integers) -> "Split":
        return cls(pictures, labels, np.arange(len(labels)), labels, np.zeros(len(labels), bool))

    @property
    def counted(self) -> Integers:
        """The rows that can test an exit.

        The heads have as good as seen an unlabelled near-duplicate of a labelled image.
        """
        labelled = self.labels != UNKNOWN
        is_new = labelled | ~np.isin(self.groups, self.groups[labelled])
        return np.flatnonzero(is_new & ~self.tuned_on)

    def first_half(self, seed: int) -> Mask:
        """A stratified half of the labelled images: the one that fine-tuning took, if it ran."""
        if self.tuned_on.any():
            return np.asarray(self.tuned_on & (self.labels != UNKNOWN))
        folds = deal_folds(self.labels, self.groups, 2, seed)
        return np.pad(folds == 0, (0, len(self.labels) - len(folds)))

    def after_tuning_on(self, rows: Mask) -> "Split":
        return replace(self, tuned_on=np.isin(self.groups, self.groups[rows]))

    def sample(self, most: int, seed: int) -> "Split":
        """About `most` labelled images, as even over the classes as can be, and as many others."""
        labels, order = self.labels, np.random.default_rng(seed).permutation(len(self.labels))
        ranks = np.empty(len(labels), np.int64)
        for label in np.unique(labels):
            members = order[labels[order] == label]
            ranks[members] = range(len(members))
        labelled = np.sort(ranks[labels != UNKNOWN])
        each = max(4, labelled[most]) if len(labelled) > most else len(labels)
        return self.take(np.flatnonzero(ranks < np.where(labels == UNKNOWN, most, each)))

    def take(self, rows: Integers) -> "Split":
        pictures, labels = [self.pictures[row] for row in rows], self.labels[rows]
        known = self.groups[rows], self.likely_classes[rows], self.tuned_on[rows]
        return Split(pictures, labels, *known, self.are_altered)


def find_split(
    pictures: Sequence[Picture], labels: Integers, networks: Networks, lane: Lane
) -> Split:
    """Images are compared by their names and outlines, and by their features in a lane."""
    (cut,) = evenly_spaced(lane.backbone.cuts, [_LIKENESS_DEPTH])
    upright = _unit(Features(networks).of(Exit(lane, cut, "grid"), pictures))
    classes, outlines = likely_classes(labels, upright), outlines_of(pictures)
    named = [picture.groups for picture in pictures]
    originals, are_altered = find_originals(pictures)
    groups = find_groups(classes, outlines, named, upright, originals)

    # A backbone that cannot run small would take longer over this than over all the rest.
    for size in smaller_sizes(lane.backbone, _TURNED_SIDE)[:1]:
        exit = Exit(replace(lane, size=size), cut, "global-average")
        turned = _unit(Features(networks, quarter_turns).of(exit, pictures))
        fewer = find_groups(classes, outlines, named, upright, originals, turned)
        if len(np.unique(fewer)) < _TURNED_GROUPS * len(np.unique(groups)):
            groups, are_altered = fewer, True
    split = Split.unrelated(pictures, labels)
    return replace(split, groups=groups, likely_classes=classes, are_altered=are_altered)


def _unit(features: Floats) -> Floats:
    return Scaling.of(features).apply(features)
