"""Timing that a noisy machine does not mislead."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

Steps = Callable[[], Iterable[object]]
"""Work that yields after each of its steps, such as a batch going through a chain of stages."""

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 200


def time_steps(chains: Sequence[Steps], seconds: float) -> list[list[float]]:
    """The milliseconds of each step of each chain, from rounds that take about `seconds` in all.

    The chains take turns, so a slow spell hits them all. Each runs twice in a row, so that its
    weights are as warm as in use. Noise only ever adds time, hence the lower quartile.
    """
    deadline = time.perf_counter() + seconds
    rounds: list[list[object]] = []
    while len(rounds) < _FEWEST_ROUNDS or (
        len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline
    ):
        rounds.append([np.minimum(_laps(chain), _laps(chain)) for chain in chains])
    return [np.quantile(laps, 0.25, axis=0).tolist() for laps in zip(*rounds, strict=True)]


def _laps(chain: Steps) -> list[float]:
    clock = [time.perf_counter()]
    clock += (time.perf_counter() for _ in chain())
    return [1000 * float(lap) for lap in np.diff(clock)]
