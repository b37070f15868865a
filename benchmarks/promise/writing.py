"""Write a file of scores, as `populations.py` reads it, from backbones and labelled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offramp.files import writing
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.plan.panel import Panel
from offramp_export.plan.search import exit_costs, screen


def write_scores(path: Path, specs: Sequence[str], data: str, options: Options) -> None:
    """The exits are those that an export would screen. Give the strongest backbone last."""
    exits: list[dict[str, Any]] = []
    files = []
    for spec in specs:
        with open_job(spec, data, options) as job:
            panel = Panel(job, job.split)
            scored = screen(job, panel)
            costs = exit_costs(job, list(scored))
        files.append([picture.path for picture in job.split.pictures])
        if files[-1] != files[0]:
            raise ValueError(f"At the size of {spec}, other images are copies of each other.")
        exits += [
            {
                "scores": each.scores,
                "backbone": Path(spec).name.removesuffix(".onnx"),
                "size": min(exit.lane.size),
                "precision": exit.lane.precision,
                "depth": exit.cut.position,
                "reach": costs[exit].reach,
                "toll": costs[exit].overhead,
            }
            for exit, each in scored.items()
        ]
    arrays: dict[str, Any] = {name: np.array([each[name] for each in exits]) for name in exits[0]}
    step = np.abs(arrays["scores"]).max() / np.iinfo(np.int16).max
    arrays["scores"] = np.round(arrays["scores"] / step).astype(np.int16)
    with writing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, labels=job.split.labels, step=step, **arrays)
