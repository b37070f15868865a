"""Which of an export's images are related, so that they cannot test each other."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from offramp_calibrate.copies import find_originals
from offramp_calibrate.duplicates import find_groups, likely_classes
from offramp_calibrate.evidence import Floats, Integers
from offramp_calibrate.samples import Picture, outlines_of
from offramp_calibrate.scaling import Scaling
from offramp_export.backbones.cuts import evenly_spaced
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.features import Extractor
from offramp_export.plan.candidates import smaller_sizes

_LIKENESS_DEPTH = 0.7  # deep enough to ignore a shift, shallow enough to tell two cats apart
_TURNED_SIDE = 64  # four passes at this size cost a third of one at 224
_TURNED_GROUPS = 0.75  # chance likenesses never leave so few of the groups


class Relatives(NamedTuple):
    groups: Integers
    classes: Integers  # each image's label, or a guess at it
    are_altered: bool  # whether the images are largely copies that were altered for training


def find_relatives(
    extractor: Extractor, pictures: Sequence[Picture], labels: Integers, exits: Iterable[Exit]
) -> Relatives:
    """`exits` are extracted in the same pass."""
    backbone = extractor.backbone
    likeness = Exit(evenly_spaced(backbone.cuts, [_LIKENESS_DEPTH])[0], backbone.size)
    extractor.extract([likeness, *exits] if extractor.pooling == "grid" else exits, pictures)
    upright = _unit_features(extractor.with_pooling("grid"), likeness, pictures)
    classes, outlines = likely_classes(labels, upright), outlines_of(pictures)
    named = [picture.groups for picture in pictures]
    originals, are_altered = find_originals(pictures)
    groups = find_groups(classes, outlines, named, upright, originals)

    # A backbone that cannot run small would take longer over this than over all the rest.
    for size in smaller_sizes(backbone, _TURNED_SIDE)[:1]:
        turned = _unit_features(extractor.turning(), Exit(likeness.cut, size), pictures)
        fewer = find_groups(classes, outlines, named, upright, originals, turned)
        if len(np.unique(fewer)) < _TURNED_GROUPS * len(np.unique(groups)):
            return Relatives(fewer, classes, True)
    return Relatives(groups, classes, are_altered)


def _unit_features(extractor: Extractor, exit: Exit, pictures: Sequence[Picture]) -> Floats:
    extractor.extract([exit], pictures)
    features = extractor.read(exit, pictures)
    return Scaling.of(features).apply(features)
