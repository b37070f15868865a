"""Exits' scores made up on the spot, with no network."""

import numpy as np

from benchmarks.promise.populations import scores_of
from offramp_calibrate.evidence import Evidence, Outcomes


def simulate(labels, skills, seed=0):
    """The last exit is the reference."""
    exits = [Outcomes.of(each, "margin") for each in scores_of(labels, skills, seed)]
    return Evidence(labels, np.arange(len(labels)), exits[-1].answers, exits, True)
