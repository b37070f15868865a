"""--min-recall: give some classes a head start, so that few of their images are missed.

If the head start is the least that leaves k of n such images missed, the true share of misses is
distributed as the (k + 1)-th smallest of n uniform numbers, whatever the scores are. That gives the
largest k for which the floor holds with 95% confidence.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from offramp.data.walking import one_spelling
from offramp.errors import DataError, UsageError, name_some
from offramp.format.metadata import Floor
from offramp_calibrate.evidence import (
    RISK,
    UNKNOWN,
    Evidence,
    Floats,
    Integers,
    Mask,
    Outcomes,
    alarms,
)
from offramp_calibrate.samples import class_numbers

log = logging.getLogger(__name__)

MOST_CLASSES_KEPT_WHOLE = 20  # up to so many, a model keeps every score in case it gets a floor
_FEWEST_HEARD = 10
_EARLY_SHARE = 1 / 6  # of the misses that are allowed, which the last exit leaves to the others
_ROUNDS = 50  # in which several floors must come to terms
_STEP = 1e-4  # past the image that sets a head start, so that rounding cannot lose it

FloorSpecs = str | Sequence[str] | Mapping[str, float]
"""`CLASS[,CLASS…]=R`, several of those, or the same as a mapping."""


def parse_floors(specs: FloorSpecs, classes: Sequence[str]) -> tuple[Floor, ...]:
    """A floor of 0 is none."""
    if isinstance(specs, Mapping):
        specs = [f"{names}={recall}" for names, recall in specs.items()]
    floors = [_parse(spec, classes) for spec in ([specs] if isinstance(specs, str) else specs)]
    named = [name for floor in floors for name in floor.classes]
    if twice := sorted({name for name in named if named.count(name) > 1}):
        raise UsageError(f"--min-recall names {name_some(twice)} twice. Give a class one floor.")
    if any(len(floor.classes) == len(classes) for floor in floors):
        raise UsageError("--min-recall names every class, and any answer is one of those.")
    return tuple(floor for floor in floors if floor.recall)


def _parse(spec: str, classes: Sequence[str]) -> Floor:
    text, _, share = spec.rpartition("=")
    try:
        recall = float(share)
    except ValueError:
        recall = math.nan
    if not (text and 0 <= recall < 1):
        raise UsageError(f"--min-recall is CLASS=R with R under 1, as in crack=0.9, not {spec!r}.")
    text = one_spelling(text)
    names = [text] if text in classes else [name.strip() for name in text.split(",")]
    if strangers := [name for name in names if name not in classes]:
        raise UsageError(
            f"--min-recall names {strangers[0]!r}, but the classes are {name_some(classes)}."
        )
    return Floor(tuple(names), recall)


def misses_allowed(images: int, recall: float) -> int:
    """Or -1, if even none among so few would not show that recall."""
    return int(np.sum(bdtr(np.arange(images), images, 1 - recall) <= RISK)) - 1


class Guard(NamedTuple):
    """One floor, on one set of images."""

    members: Integers  # its classes
    votes: Floats  # of each image, and 0 for those of other classes; related images share one
    allowed: int

    def missed(self, answers: Integers) -> Mask:
        return ~np.isin(answers, self.members)

    def holds(self, answers: Integers, at_last_exit: Integers) -> bool:
        """One miss is kept in hand, since thresholds are lowered until the next would show."""
        either = self.missed(answers) | self.missed(at_last_exit)
        return bool(self.votes @ either <= self.allowed - 1 + 1e-9)


def guards_for(
    floors: Iterable[Floor], classes: Sequence[str], labels: Integers, groups: Integers,
    latest: Sequence[Mask] = (),
) -> list[Guard]:  # fmt: skip
    """On all the images, and on the first of the `latest` sets that has enough of the classes.

    If none has, the last can still speak against a head start, though not for it.
    """
    guards: list[Guard] = []
    for floor in floors:
        members = class_numbers(floor.classes, classes)
        own = np.isin(labels, members)
        votes, *recent = (
            (own & rows) / np.bincount(groups, own & rows).clip(1)[groups]
            for rows in (own, *latest)
        )
        if (count := round(votes.sum())) < (needed := _images_needed(floor)):
            raise DataError(
                f"A recall of {floor.recall:g} cannot be shown with {count} distinct images of "
                f"{name_some(floor.classes)}: add at least {needed - count} more, and better "
                f"{4 * needed - count}, or ask for less."
            )
        enough = [votes, *[each for each in recent if round(each.sum()) >= needed][:1]]
        guards += (Guard(members, x, misses_allowed(round(x.sum()), floor.recall)) for x in enough)
        if recent and not enough[1:] and recent[-1].sum() >= _FEWEST_HEARD:
            guards.append(
                Guard(members, recent[-1], int((1 - floor.recall) * recent[-1].sum()) + 1)
            )
    return guards


def warn_of_few_new(floors: Iterable[Floor], classes: Sequence[str], evidence: Evidence) -> None:
    for floor in floors if evidence.added_in.any() else ():
        own = np.isin(evidence.labels, class_numbers(floor.classes, classes))
        count = len(np.unique(evidence.groups[own & (evidence.added_in > 0)]))
        if count < (needed := _images_needed(floor)):
            log.warning(
                "The floor for %s cannot be shown on images like the new ones, which have only %d "
                "of those. Calibrate on at least %d more, with their labels.",
                *(name_some(floor.classes), count, needed - count),
            )


def _images_needed(floor: Floor) -> int:
    return math.ceil(math.log(RISK) / math.log(floor.recall))


def least_leans(scores: Floats, guards: Sequence[Guard], spares: bool) -> Floats:
    """For each class, the least head start that keeps every floor.

    If it `spares` some of the misses, early exits can make them.
    """
    leans = np.zeros(scores.shape[1], np.float32)
    for _ in range(_ROUNDS):
        before = leans.copy()
        for members, votes, allowed in guards:
            kept = max(0, allowed - spares * max(1, round(_EARLY_SHARE * allowed)))
            gaps = gaps_to(scores + leans, members)
            hardest_first = np.argsort(-gaps)
            first_caught = np.searchsorted(np.cumsum(votes[hardest_first]), kept + 1e-9, "right")
            if (gap := gaps[hardest_first[first_caught]]) >= 0:
                leans[members] += gap + _STEP
        if (leans == before).all():
            return leans
    raise DataError("These floors on recall cannot all be kept together. Lower one of them.")


def matching_leans(scores: Floats, guards: Sequence[Guard], reference: Integers) -> Floats:
    """Those with which an exit gives each floor's labels as often as the reference does."""
    leans = np.zeros(scores.shape[1], np.float32)
    for members, *_ in [*guards] * 3:
        gaps = gaps_to(scores + leans, members)
        leans[members] += np.quantile(gaps, np.isin(reference, members).mean())
    return leans


def gaps_to(scores: Floats, members: Integers) -> Floats:
    """How far each image is from getting one of those labels."""
    others = np.delete(scores, members, axis=1).max(axis=1)
    return np.asarray(others - scores[:, members].max(axis=1))


def with_floors(
    evidence: Evidence, floors: Sequence[Floor], classes: Sequence[str]
) -> tuple[Evidence, list[tuple[float, ...]]]:
    """The evidence as it is once the exits lean, and their leans. The last is the reference."""
    if not floors:
        return evidence, [()] * len(evidence.exits)
    if evidence.exits[-1].scores.shape[1] < len(classes):
        raise UsageError(
            "This model keeps only each image's best scores, and a floor needs them all. "
            "Give --min-recall to `offramp export`, with the default method."
        )
    guards = guards_for(floors, classes, evidence.labels, evidence.groups, [*evidence.latest()])
    *early, last = (exit.all_scores(len(classes)) for exit in evidence.exits)
    final = least_leans(last, guards, spares=bool(early))
    answers = (last + final).argmax(axis=1)
    leans = [*(matching_leans(scores, guards, answers) for scores in early), final]
    leaning = replace(
        evidence,
        exits=[Outcomes.of(x + y, "margin") for x, y in zip([*early, last], leans, strict=True)],
        reference=np.where(evidence.reference == UNKNOWN, UNKNOWN, answers),
        last_is_reference=True,
        guards=[partial(guard.holds, at_last_exit=answers) for guard in guards],
    )
    return leaning, [tuple(each.tolist()) for each in leans]


def with_figures(
    floor: Floor, classes: Sequence[str], labels: Integers, answers: Integers, unleaned: Integers
) -> Floor:
    members = class_numbers(floor.classes, classes)
    caught, false = alarms(members, labels, answers)
    _, false_before = alarms(members, labels, unleaned)
    shares = (float(each.mean()) for each in (caught, false, false_before))
    return Floor(floor.classes, floor.recall, *shares)
