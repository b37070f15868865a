"""Write a file of scores, as `populations.py` reads it, from backbones and labelled images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from offramp.files import writing
from offramp_export.backbones.sources import short_name
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.plan.costs import costs_of, profile_for
from offramp_export.plan.panel import Panel
from offramp_export.plan.survey import survey


def write_scores(path: Path, specs: Sequence[str], data: str, options: Options) -> None:
    """The exits are those that an export would screen. Give the strongest backbone last."""
    with open_job(specs, data, options) as job:
        scores = survey(Panel(job, job.split), options.alpha).scores
        costs = costs_of(job, profile_for(job, list(scores)), scores)
    exits = [
        {
            "scores": scores[exit].scores,
            "backbone": short_name(exit.backbone.name),
            "size": min(exit.lane.size),
            "precision": exit.lane.precision,
            "depth": exit.cut.position,
            "reach": costs[exit].reach,
            "toll": costs[exit].overhead,
        }
        for exit in sorted(scores, key=lambda exit: job.backbones.index(exit.backbone))
    ]
    arrays: dict[str, Any] = {name: np.array([each[name] for each in exits]) for name in exits[0]}
    step = np.abs(arrays["scores"]).max() / np.iinfo(np.int16).max
    arrays["scores"] = np.round(arrays["scores"] / step).astype(np.int16)
    with writing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, labels=job.split.labels, step=step, **arrays)
