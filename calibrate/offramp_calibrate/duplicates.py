"""Find images that are too alike to test each other: video frames, bursts, crops of one photo.

Distances are judged against the image's own class, since what is alike for holiday photos is
ordinary for solar cells.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from offramp_calibrate.evidence import UNKNOWN, Floats, Integers
from offramp_calibrate.sketches import SAME_FRAME, Sketches, unit_vectors

_SAME_SCENE = 0.85  # of the distance at which an unrelated nearest neighbour is expected
_CHANCE = 0.1  # as a rank: the distance within which one image in ten has an unrelated neighbour
_NEAR, _FAR = 12, 24  # ranks of neighbours that are taken to be unrelated
_ROWS = 1024  # of a distance matrix at a time

Pair = tuple[int, int]


def find_groups(
    classes: Integers,
    sketches: Sketches,
    named_groups: Sequence[frozenset[bytes]],
    features: Floats | None = None,
    originals: Sequence[Hashable] = (),
    turned: Floats | None = None,
) -> Integers:
    """A group number for each image, from its sketch and its unit-length features.

    The last images may come with their `originals`. Unlike a group's name, that joins an image to
    its copies without ruling out that it is like others too. `turned` features are those that
    turning an image does not change.
    """
    unknown: list[Iterable[Hashable]] = [()] * (len(classes) - len(originals))
    pairs = [*_sharing_a_name(named_groups), *_sharing_a_name([*unknown, *zip(originals)])]
    for rows in (np.flatnonzero(classes == each) for each in np.unique(classes)):
        if len(rows) < 3:
            continue
        signs = unit_vectors(sketches[rows])
        usual = _distances_at(signs, [round(0.75 * (len(rows) - 1))])[:, 0]
        found = [*_closer_than(signs, SAME_FRAME * usual)]
        if features is not None:
            (nearest,) = _expected_at(features[rows], [1])
            found += _closer_than(features[rows], _SAME_SCENE * nearest)
        if turned is not None:
            # These tell less apart, so a likeness must also be one that chance seldom gives.
            nearest, by_chance = _expected_at(turned[rows], [1, _CHANCE])
            found += _closer_than(turned[rows], np.minimum(_SAME_SCENE * nearest, by_chance))
        # Named groups are trusted: they are large, so a few chance likenesses would fuse them all.
        found = [(rows[a], rows[b]) for a, b in found]
        pairs += [(a, b) for a, b in found if not (named_groups[a] and named_groups[b])]
    first, second = np.array(pairs, np.int64).reshape(-1, 2).T
    links = coo_array((np.ones(len(first), bool), (first, second)), (len(classes),) * 2)
    return np.asarray(connected_components(links, directed=False)[1])


def likely_classes(labels: Integers, features: Floats) -> Integers:
    """The labels, with each unlabelled image in the class of the labelled one most like it."""
    known = labels != UNKNOWN
    classes, examples = labels.copy(), features[known]
    for start in range(0, np.count_nonzero(~known), _ROWS):
        rows = np.flatnonzero(~known)[start : start + _ROWS]
        classes[rows] = labels[known][(features[rows] @ examples.T).argmax(axis=1)]
    return classes


def _sharing_a_name(named_groups: Sequence[Iterable[Hashable]]) -> Iterator[Pair]:
    first: dict[Hashable, int] = {}
    for row, names in enumerate(named_groups):
        yield from ((first.setdefault(name, row), row) for name in names)


def _expected_at(vectors: Floats, ranks: Sequence[float]) -> list[Floats]:
    """Distance grows as a power of a neighbour's rank: follow that from two far ranks to these."""
    far = min(_FAR, len(vectors) - 1)
    near = min(_NEAR, math.floor(0.7 * far))
    at_near, at_far = _distances_at(vectors, [near, far]).clip(1e-9).T
    power = np.median(np.log(at_far / at_near)) / math.log(far / near)
    return [at_near * (rank / near) ** power for rank in ranks]


def _distances_at(vectors: Floats, ranks: list[int]) -> Floats:
    """Each vector's cosine distance to its neighbours of some ranks; rank 0 is itself."""
    return np.vstack([np.partition(block, ranks)[:, ranks] for _, block in _distances(vectors)])


def _closer_than(vectors: Floats, limits: Floats) -> Iterator[Pair]:
    for start, block in _distances(vectors):
        close = block < np.minimum(limits[start : start + _ROWS, np.newaxis], limits)
        # A few dozen links hold a group together; all those of a long video would not fit.
        for row, others in enumerate(close, start):
            columns = np.flatnonzero(others)
            yield from ((row, int(column)) for column in columns[:: max(1, len(columns) // 32)])


def _distances(vectors: Floats) -> Iterator[tuple[int, Floats]]:
    for start in range(0, len(vectors), _ROWS):
        yield start, 1 - vectors[start : start + _ROWS] @ vectors.T
