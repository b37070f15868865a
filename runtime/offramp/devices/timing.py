"""Timing that a noisy machine does not mislead."""

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np

Steps = Callable[[], Iterable[object]]
"""Work that yields after each of its steps, such as a batch going through a chain of stages."""

_USUAL_ROUNDS, _MOST_ROUNDS = 5, 200


def time_steps(chains: Sequence[Steps], seconds: float) -> list[list[float]]:
    """The milliseconds of each step of each chain, from rounds that take about `seconds` in all.

    The chains take turns, so a slow spell hits them all. Each runs twice in a row, so that its
    weights are as warm as in use. Noise only ever adds time, hence the lower quartile.
    """
    start = time.perf_counter()
    rounds: list[list[object]] = []
    while _wants_another(len(rounds), (time.perf_counter() - start) / (seconds or 1e-9)):
        rounds.append([np.minimum(_laps(chain), _laps(chain)) for chain in chains])
    return [np.quantile(laps, 0.25, axis=0).tolist() for laps in zip(*rounds, strict=True)]


def _wants_another(rounds: int, time_spent: float) -> bool:
    """`time_spent` is a share of what was allowed. Long rounds are steadier, so fewer will do."""
    return rounds < (_MOST_ROUNDS if time_spent < 1 else _USUAL_ROUNDS if time_spent < 5 else 2)


def _laps(chain: Steps) -> list[float]:
    clock = [time.perf_counter()]
    clock += (time.perf_counter() for _ in chain())
    return [1000 * float(lap) for lap in np.diff(clock)]
