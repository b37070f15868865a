"""A file of many exits' scores, whose images are taken to be all the images there are.

An export sees a draw from them, with replacement, and is then scored on them all. That gives its
true loss, with no test noise.

    labels           images                     class numbers
    scores           exits × images × classes   int16, out of fold; multiply by `step`
    backbone, size   exits                      they name its lane, with `precision` if it is there
    depth            exits                      the order within a lane
    reach, toll      exits                      milliseconds: `Candidate`'s reach and overhead
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from offramp_calibrate.evidence import Floats, Integers
from offramp_calibrate.plans import Candidate, Scores


class Population(NamedTuple):
    labels: Integers
    scores: Scores
    references: list[Candidate]  # the strongest backbone's exits in its native lane

    def scores_of(self, rows: Integers) -> dict[Candidate, Floats]:
        return {exit: scores[rows] for exit, scores in self.scores.items()}


@lru_cache(1)
def read_population(path: Path, backbones: Sequence[str]) -> Population:
    """Of those backbones, or of all. The strongest is the one that stands last in the file."""
    with np.load(path) as file:
        names, sizes = file["backbone"].tolist(), file["size"].tolist()
        precisions = file["precision"].tolist() if "precision" in file else ["fp32"] * len(names)
        used = {_named(name, names) for name in backbones} or set(names)
        lanes, step = list(zip(names, sizes, precisions, strict=True)), np.float32(file["step"])
        numbers = (file[name].tolist() for name in ("depth", "reach", "toll"))
        exits = map(Candidate, lanes, *numbers, strict=True)
        scores = {
            exit: each * step
            for exit, each, name in zip(exits, file["scores"], names, strict=True)
            if name in used
        }
        labels = file["labels"].astype(np.int64)
    strongest = max(used, key=names.index)
    native = max(lanes, key=lambda lane: (lane[0] == strongest, lane[2] == "fp32", lane[1]))
    return Population(labels, scores, [exit for exit in scores if exit.lane == native])


def _named(start: str, names: Sequence[str]) -> str:
    found = {name for name in names if name.lower().startswith(start.lower())}
    if start not in found and len(found) != 1:
        raise click.UsageError(f"{start!r} does not name one of {', '.join(sorted(set(names)))}.")
    return start if start in found else found.pop()


@cache
def rivals() -> Population:
    """150 cheap exits that differ in nothing but luck, which is the hardest case for a search."""
    labels = np.arange(8000) % 4
    exits = [Candidate(lane, 0, 1 + lane / 1000, 0.1) for lane in range(150)]
    reference = Candidate("reference", 0, 20, 0.1)
    scores = scores_of(labels, [*[3.5] * len(exits), 9])
    return Population(labels, dict(zip([*exits, reference], scores, strict=True)), [reference])


def scores_of(labels: Integers, skills: Sequence[float], seed: int = 0) -> list[Floats]:
    """Made-up exits, one for each skill. They find the same images hard, and err independently."""
    random, classes = np.random.default_rng(seed), labels.max() + 1
    ease = random.gamma(4, 0.25, (len(labels), 1)) * np.eye(classes)[labels]
    return [((s * ease + random.normal(size=ease.shape)) / (1 + s)).astype("f") for s in skills]
