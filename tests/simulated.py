"""Exits' scores made up on the spot, with no network."""

import numpy as np

from offramp_calibrate.evidence import Evidence, Outcomes


def scores_of(labels, skills, seed=0):
    """An exit for each skill. They find the same images hard, and err independently."""
    random, classes = np.random.default_rng(seed), labels.max() + 1
    ease = random.gamma(4, 0.25, (len(labels), 1)) * np.eye(classes)[labels]
    return [((s * ease + random.normal(size=ease.shape)) / (1 + s)).astype("f") for s in skills]


def simulate(labels, skills, seed=0):
    """The last exit is the reference."""
    exits = [Outcomes.of(each, "margin") for each in scores_of(labels, skills, seed)]
    return Evidence(labels, np.arange(len(labels)), exits[-1].answers, exits, True)
