"""Many draws of one setting, and the settings that docs/benchmarks.md reports."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.promise.paths import PATHS, Draw, Result
from benchmarks.promise.populations import Population, read_population, rivals
from offramp.progress import track


class Setting(NamedTuple):
    scores: str | None  # the file, or None for the made-up `rivals`
    images: int
    backbones: str  # the starts of their names, between commas; none for all
    path: str = "plain"
    alpha: float = 0.01
    to_beat: float | None = None  # milliseconds; see docs/benchmarks.md


TABLE = [
    Setting("caltech.npz", 3060, "R", to_beat=1.89),
    Setting("caltech.npz", 3060, "M,R", to_beat=1.31),
    Setting("caltech.npz", 3060, "M,R,D", to_beat=1.64),
    Setting("caltech.npz", 1020, "M,R", to_beat=1.42),
    Setting("flowers.npz", 1000, "R", to_beat=2.72),
    Setting("flowers.npz", 1000, "M,R", to_beat=2.34),
    Setting("flowers.npz", 1000, "M,R,D", to_beat=6.05),
    Setting("flowers.npz", 400, "M,R,D", to_beat=9.66),
    Setting("terriers.npz", 1140, "M,R", to_beat=4.02),
    Setting("steel.npz", 600, "M,R", to_beat=0.47),
    Setting("steel.npz", 300, "M,R", to_beat=0.84),
    Setting(None, 1000, ""),
    Setting("flowers.npz", 2000, "M,R", "rare-class"),
    Setting("steel.npz", 2000, "M,R", "rare-class"),
    Setting("flowers.npz", 2000, "M,R,D", "groups"),
    Setting("terriers.npz", 2000, "M,R", "groups"),
    Setting("flowers.npz", 1000, "M,R,D", "unlabelled"),
    Setting("terriers.npz", 2000, "M,R", "unlabelled"),
    Setting("flowers.npz", 2000, "M,R,D", "other-last-exit", 0.02),
    Setting("steel.npz", 1000, "M,R", "other-last-exit"),
    Setting("flowers.npz", 1000, "M,R", "reject"),
    Setting("terriers.npz", 1140, "M,R", "reject"),
    Setting("flowers.npz", 1000, "M,R,D", "named-exits"),
    Setting("terriers.npz", 1140, "M,R", "named-exits"),
    Setting("flowers.npz", 200, "M,R", "keep-head-one-exit"),
    Setting("flowers.npz", 200, "M,R", "keep-head-one-exit", 0.04),
    Setting("flowers.npz", 1000, "M,R,D", "keep-head"),
    Setting("terriers.npz", 4000, "M,R", "keep-head"),
    Setting("flowers.npz", 2000, "M,R,D", "changed-data"),
    Setting("steel.npz", 1000, "M,R", "changed-data"),
]


def measure(setting: Setting, draws: int, seed: int) -> dict[str, float]:
    _population(setting)  # a wrong file or name fails here, and not in every worker
    with ProcessPoolExecutor(os.cpu_count(), initializer=_use_one_thread) as pool:
        results = pool.map(partial(_export, setting, seed), range(draws))
        return summary(list(track(results, "Draws", draws)), setting.alpha)


def _use_one_thread() -> None:
    """A limit reaches only loaded libraries. To find this function, a worker loads them all."""
    threadpool_limits(1)


def summary(results: Sequence[Result], alpha: float) -> dict[str, float]:
    losses, early, ends_early, declined, times = np.array(results).T
    figures = {
        "over_alpha": (losses > alpha + 1e-9) & (declined == 0),
        "mean_loss": losses,
        "mean_ms": times,
        "leave_early": early,
        "end_before_reference": ends_early,
        "declined": declined,
    }
    return {name: float(each.mean()) for name, each in figures.items() if not np.isnan(each).any()}


def _export(setting: Setting, seed: int, number: int) -> Result:
    random = np.random.default_rng([seed, number])
    draw = Draw.at_random(_population(setting), setting.alpha, setting.images, random)
    return PATHS[setting.path](draw, random)


def _population(setting: Setting) -> Population:
    if setting.scores is None:
        return rivals()
    return read_population(Path(setting.scores), tuple(filter(None, setting.backbones.split(","))))
