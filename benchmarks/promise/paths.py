"""One export from a population's scores, along each path that the promise has to hold on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from benchmarks.promise.populations import Population
from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Outcomes, route
from offramp_calibrate.familiarity import Familiarity, with_gates
from offramp_calibrate.planning import Planner, Space
from offramp_calibrate.plans import Candidate, Plan, Scores
from offramp_calibrate.promise import Promise
from offramp_calibrate.recalibration import with_new_images
from offramp_calibrate.rules import RULES

_RULE = RULES["harms"]
_RARITY, _GROUP_SIZE, _LABELLED_SHARE, _REJECT_SHARE, _NEW_IMAGES = 0.2, 4, 0.2, 0.05, 500


class Result(NamedTuple):
    loss: float  # in the worse of the accuracies that are promised
    early: float  # the share of images that leave before the last exit
    ends_early: bool  # whether the last exit is another than the reference
    declined: bool = False  # whether the user was told that the promise could not be shown
    milliseconds: float = math.nan


@dataclass(frozen=True)
class Draw:
    """What an export is given, and what it will be judged on."""

    population: Population
    alpha: float
    rows: Integers
    labels: Integers
    groups: Integers
    frequencies: Floats  # of the population's images where the model will run
    mimics_classifier: bool = False

    @classmethod
    def at_random(
        cls, population: Population, alpha: float, images: int, random: np.random.Generator,
        weights: Floats | None = None,
    ) -> Draw:  # fmt: skip
        weights = np.ones(len(population.labels)) if weights is None else weights
        rows = random.choice(len(weights), images, p=weights / weights.sum())
        labels = population.labels[rows]
        return cls(population, alpha, rows, labels, np.arange(images), weights / weights.sum())

    def most_accurate(self, exits: list[Candidate]) -> Candidate:
        scores = self.population.scores
        return max(exits, key=lambda x: np.sum(scores[x][self.rows].argmax(axis=1) == self.labels))

    def space(self) -> Space:
        return Space(list(self.population.scores), self.most_accurate(self.population.references))

    def export(self, space: Space) -> tuple[Plan, Evidence]:
        scores: Scores = self.population.scores_of(self.rows)
        images = Evidence.of_reference(
            self.labels, self.groups, scores[space.reference], self.mimics_classifier
        )
        planner = Planner(space, _RULE, self.alpha)
        return planner.settle(planner.propose(images, scores), images, scores)

    def judge(self, plan: Plan, evidence: Evidence, exits: list[Outcomes] | None = None) -> Result:
        """Set the plan's thresholds on the evidence, and run the whole population through it."""
        labels, scores = self.population.labels, self.population.scores
        exits = exits or plan.outcomes(scores, _RULE.confidence)
        leaves, answers = route(exits, _RULE.thresholds(evidence, self.alpha))
        lost = 1.0 * (scores[plan.reference].argmax(axis=1) == labels) - (answers == labels)
        losses = [self.frequencies @ lost]
        if not self.mimics_classifier:
            by_class = np.bincount(labels, self.frequencies)
            weights = self.frequencies / by_class[labels] / np.count_nonzero(by_class)
            losses.append(weights @ lost)
        time = plan.mean_time(leaves, self.frequencies)
        promise = Promise(evidence, self.alpha)
        declined = promise.lacks_new_images or not promise.is_within_reach
        early = float(self.frequencies @ (leaves < len(plan.exits) - 1))
        return Result(float(max(losses)), early, not evidence.last_is_reference, declined, time)


def plain(draw: Draw, random: np.random.Generator) -> Result:
    return draw.judge(*draw.export(draw.space()))


def rare_class(draw: Draw, random: np.random.Generator) -> Result:
    """The class that the exits find hardest is a fifth as common as it was."""
    population, labels = draw.population, draw.population.labels
    hardest = np.argmax(np.bincount(labels, _hardness(population)) / np.bincount(labels).clip(1))
    weights = np.where(labels == hardest, _RARITY, 1)
    return plain(Draw.at_random(population, draw.alpha, len(draw.rows), random, weights), random)


def groups(draw: Draw, random: np.random.Generator) -> Result:
    """Images come four at a time, of one class and about as hard, like those of one patient."""
    labels = draw.population.labels
    alike = np.lexsort([_hardness(draw.population), labels])
    starts = random.integers(len(labels), size=len(draw.rows) // _GROUP_SIZE)
    rows = alike[np.add.outer(starts, range(_GROUP_SIZE)).ravel() % len(labels)]
    numbers = np.arange(len(rows)) // _GROUP_SIZE
    return plain(replace(draw, rows=rows, labels=labels[rows], groups=numbers), random)


def unlabelled(draw: Draw, random: np.random.Generator) -> Result:
    """Four images in five have no label."""
    is_labelled = draw.groups < _LABELLED_SHARE * len(draw.rows)
    return plain(replace(draw, labels=np.where(is_labelled, draw.labels, UNKNOWN)), random)


def other_last_exit(draw: Draw, random: np.random.Generator) -> Result:
    """The reference's lane may not run, as with `--precision int8`."""
    space = draw.space()
    allowed = [exit for exit in space.exits if exit.lane != space.reference.lane]
    space = space._replace(exits=allowed, substitute=draw.most_accurate(allowed))
    return draw.judge(*draw.export(space))


def named_exits(draw: Draw, random: np.random.Generator) -> Result:
    """`--exits`: the ends of three lanes, spread over the costs, and then the reference."""
    return draw.judge(*draw.export(_named(draw.space(), (0.2, 0.5, 0.8))))


def reject(draw: Draw, random: np.random.Generator) -> Result:
    """`--reject`. A file has no features, so an image's familiarity is its best score alone."""
    space = draw.space()
    space = space._replace(endings=draw.population.references)
    plan, evidence = draw.export(space)
    measures = [Familiarity(np.empty(0), 1, 0)] * len(plan.exits)
    values = [exit.scores[:, 0] for exit in evidence.exits]
    evidence, measures = with_gates(evidence, measures, values, [], _REJECT_SHARE)
    gated = [
        replace(exit, confidence=measure.confidence(exit.confidence, exit.scores[:, 0]))
        for exit, measure in zip(
            plan.outcomes(draw.population.scores, _RULE.confidence), measures, strict=True
        )
    ]
    return draw.judge(plan, evidence, gated)


def keep_head(draw: Draw, random: np.random.Generator) -> Result:
    """`--keep-head`: the reference stands for the user's classifier, and every change counts."""
    draw, space = _mimicking(draw)
    return draw.judge(*draw.export(space))


def keep_head_one_exit(draw: Draw, random: np.random.Generator) -> Result:
    draw, space = _mimicking(draw)
    return draw.judge(*draw.export(_named(space, (0.5,))))


def changed_data(draw: Draw, random: np.random.Generator) -> Result:
    """After the export, the exits' error rate triples, and `calibrate` gets 500 new images."""
    plan, evidence = draw.export(draw.space())
    hardness = _hardness(draw.population)

    def excess(tilt: float) -> float:
        return float(np.average(hardness, weights=np.exp(tilt * hardness)) - 3 * hardness.mean())

    weights = np.exp(brentq(excess, 0, 100) * hardness)
    new = Draw.at_random(draw.population, draw.alpha, _NEW_IMAGES, random, weights)
    exits = plan.outcomes({x: new.population.scores[x][new.rows] for x in plan.exits}, "margin")
    return new.judge(plan, with_new_images(evidence, new.labels, new.groups, exits, draw.alpha))


def _hardness(population: Population) -> Floats:
    """The share of the exits that get each image wrong."""
    wrong = [each.argmax(axis=1) != population.labels for each in population.scores.values()]
    return np.asarray(np.mean(wrong, axis=0))


def _named(space: Space, places: tuple[float, ...]) -> Space:
    ends = {x.lane: x for x in sorted(space.exits, key=lambda exit: exit.depth)}.values()
    cheaper = sorted((x for x in ends if x.lane != space.reference.lane), key=lambda x: x.reach)
    named = [*dict.fromkeys(cheaper[int(at * len(cheaper))] for at in places), space.reference]
    return space._replace(exits=named, named=[named])


def _mimicking(draw: Draw) -> tuple[Draw, Space]:
    classifier = max(draw.population.references, key=lambda exit: exit.depth)
    answers = draw.population.scores[classifier].argmax(axis=1)
    population = draw.population._replace(labels=answers)
    draw = replace(draw, population=population, labels=answers[draw.rows], mimics_classifier=True)
    return draw, Space(list(population.scores), classifier, endings=[classifier])


PATHS: dict[str, Callable[[Draw, np.random.Generator], Result]] = {
    path.__name__.replace("_", "-"): path
    for path in (
        *(plain, rare_class, groups, unlabelled, other_last_exit, named_exits, reject),
        *(keep_head, keep_head_one_exit, changed_data),
    )
}
