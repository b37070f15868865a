"""Which of an export's images are related, found once, and every division of them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from offramp_calibrate.copies import find_originals
from offramp_calibrate.duplicates import find_groups, likely_classes
from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Mask, Outcomes
from offramp_calibrate.heads import deal_folds
from offramp_calibrate.losses import LossMeter
from offramp_calibrate.samples import Picture
from offramp_calibrate.scaling import Scaling
from offramp_calibrate.sketches import stacked
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut, evenly_spaced
from offramp_export.lanes.exits import Exit, Lane
from offramp_export.lanes.features import Features
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.passes import quarter_turns
from offramp_export.plan.candidates import smaller_lanes

_LIKENESS_DEPTH = 0.7  # deep enough to ignore a shift, shallow enough to tell two cats apart
_LIKENESS_SIDE, _LIKENESS_WORK = 96, 8e8  # the least size, and the most multiplications
_TURNED_SIDE = 64  # four passes at this size cost a third of one at 224
_TRIAL_IMAGES = 600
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
    def unrelated(cls, pictures: Sequence[Picture], labels: Integers) -> Split:
        return cls(pictures, labels, np.arange(len(labels)), labels, np.zeros(len(labels), bool))

    @property
    def counted(self) -> Integers:
        """The rows that can test an exit.

        The heads have as good as seen an unlabelled near-duplicate of a labelled image.
        """
        labelled = self.labels != UNKNOWN
        is_new = labelled | ~np.isin(self.groups, self.groups[labelled])
        return np.flatnonzero(is_new & ~self.tuned_on)

    def worth(self, mimics_classifier: bool) -> float:
        """The effective sample size of those rows, as in `LossMeter`."""
        rows, classes = self.counted, self.likely_classes[self.counted]
        evidence = Evidence(
            self.labels[rows],
            self.groups[rows],
            classes,
            [Outcomes.certain(classes)],
            True,
            mimics_classifier,
        )
        return LossMeter(evidence).worth

    def first_half(self, seed: int) -> Mask:
        """A stratified half of the labelled images: the one that fine-tuning took, if it ran."""
        if self.tuned_on.any():
            return np.asarray(self.tuned_on & (self.labels != UNKNOWN))
        folds = deal_folds(self.labels, self.groups, 2, seed)
        return np.pad(folds == 0, (0, len(self.labels) - len(folds)))

    def after_tuning_on(self, rows: Mask) -> Split:
        return replace(self, tuned_on=np.isin(self.groups, self.groups[rows]))

    def order(self, seed: int) -> Integers:
        """The rows at random. Two images keep their order whatever others are added."""
        keys = [hashlib.sha256(b"%d %s" % (seed, each.hash)).digest() for each in self.pictures]
        return np.argsort(np.array(keys))

    def sample(self, most: int, seed: int) -> Split:
        """About `most` labelled images, as even over the classes as can be, and as many others.

        It holds every smaller sample, and changes little when images are added.
        """
        labels, order = self.labels, self.order(seed)
        ranks = np.empty(len(labels), np.int64)
        for label in np.unique(labels):
            members = order[labels[order] == label]
            ranks[members] = range(len(members))
        labelled = np.sort(ranks[labels != UNKNOWN])
        each = max(4, labelled[most]) if len(labelled) > most else len(labels)
        return self.take(np.flatnonzero(ranks < np.where(labels == UNKNOWN, most, each)))

    def take(self, rows: Integers) -> Split:
        pictures, labels = [self.pictures[row] for row in rows], self.labels[rows]
        known = self.groups[rows], self.likely_classes[rows], self.tuned_on[rows]
        return Split(pictures, labels, *known, self.are_altered)


def find_split(pictures: Sequence[Picture], labels: Integers, networks: Networks) -> Split:
    """Images are compared by their names and outlines, and by their features in a cheap lane."""
    lane = _likeness_lane(list(networks.recipes))
    cut = _likeness_cut(lane)
    upright = _unit(Features(networks).of(Exit(lane, cut, "grid"), pictures))
    classes, outlines = likely_classes(labels, upright), stacked(x.outline for x in pictures)
    named = [picture.groups for picture in pictures]
    originals, are_altered = find_originals(pictures)
    groups = find_groups(classes, outlines, named, upright, originals)

    def turned_groups(rows: Integers, exit: Exit) -> Integers | None:
        """Those of some rows, if allowing for turns joins many more of them."""
        turned = _unit(Features(networks, quarter_turns).of(exit, [pictures[row] for row in rows]))
        own_names, own_originals = [named[row] for row in rows], [originals[row] for row in rows]
        fewer = find_groups(
            classes[rows], outlines[rows], own_names, upright[rows], own_originals, turned
        )
        return fewer if len(set(fewer)) < _TURNED_GROUPS * len(set(groups[rows])) else None

    # A backbone that cannot run small would take longer over this than over all the rest.
    for small in smaller_lanes(lane.backbone, _TURNED_SIDE)[:1]:
        exit, trial = Exit(small, _likeness_cut(small), "global-average"), _some_classes(classes)
        fewer = turned_groups(trial, exit)
        if fewer is not None and len(trial) < len(classes):
            fewer = turned_groups(np.arange(len(classes)), exit)
        if fewer is not None:
            groups, are_altered = fewer, True
    split = Split.unrelated(pictures, labels)
    return replace(split, groups=groups, likely_classes=classes, are_altered=are_altered)


def _some_classes(classes: Integers) -> Integers:
    """The rows of enough whole classes to show whether the images are largely turned copies."""
    order = np.random.default_rng(0).permutation(np.unique(classes))
    count = np.searchsorted(np.cumsum(np.bincount(classes)[order]), _TRIAL_IMAGES) + 1
    return np.flatnonzero(np.isin(classes, order[:count]))


def _likeness_lane(backbones: Sequence[Backbone]) -> Lane:
    """Of the cheap lanes, the one that sees the most detail; or else the cheapest."""
    lanes = [
        x for each in backbones for x in (Lane.native(each), *smaller_lanes(each, _LIKENESS_SIDE))
    ]
    limit = max(_LIKENESS_WORK, min(lane.multiplications for lane in lanes))
    cheap = [lane for lane in lanes if lane.multiplications <= limit]
    return max(cheap, key=lambda lane: (min(lane.size), lane.multiplications))


def _likeness_cut(lane: Lane) -> Cut:
    return evenly_spaced(lane.cuts, [_LIKENESS_DEPTH])[0]


def _unit(features: Floats) -> Floats:
    return Scaling.of(features).apply(features)
