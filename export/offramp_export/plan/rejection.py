"""Make a chosen plan refuse images of none of its classes."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.errors import DataError
from offramp_calibrate.evidence import UNKNOWN, Floats
from offramp_calibrate.familiarity import fit_familiarity, with_gates
from offramp_calibrate.samples import read_pictures
from offramp_export.plan.jobs import (
    Choice,
    Job,
    exit_outcomes,
    exit_scores,
    fit_heads,
    pooled_features,
)

_GRAINS = (1, 2, 4, 8, 16, 32, 64, 128)  # cells a side


def refusing_strangers(job: Job, choice: Choice, share: float) -> Choice:
    evidence = choice.evidence
    known = evidence.labels != UNKNOWN  # there may be strangers among the unlabelled
    if known.sum() < (needed := math.ceil(1 / share - 1 - 1e-9)):
        raise DataError(
            f"To refuse at most {share:.1%} of the known images takes {needed} of them, "
            f"and there are {known.sum()} to spare. Add labelled images, or raise --reject-share."
        )
    measures, values = [], []
    for exit, outcomes in zip(choice.exits, evidence.exits, strict=True):
        features, best = pooled_features(job, exit, job.pictures), outcomes.scores[:, 0]
        measure, familiarity = fit_familiarity(choice.trainer, features, choice.rows, best)
        measures.append(measure)
        values.append(familiarity)

    of_patterns = _on_patterns(job, replace(choice, familiarity=measures))
    evidence, measures = with_gates(evidence, measures, values, of_patterns, share)
    return replace(choice, evidence=evidence, familiarity=measures)


def _on_patterns(job: Job, choice: Choice) -> list[Floats]:
    """Each exit's familiarity with random patterns."""
    recipe = job.extractor.recipe
    with tempfile.TemporaryDirectory() as folder:
        for number, pattern in enumerate(_patterns((recipe.width, recipe.height))):
            pattern.save(Path(folder, f"{number}.bmp"))
        pictures = read_pictures(None, folder, recipe, job.device)
        scores = exit_scores(job, choice, fit_heads(job, choice, choice.exits), pictures)
    return [each.confidence for each in exit_outcomes(job, choice, scores, pictures)]


def _patterns(size: tuple[int, int]) -> Iterator[Image.Image]:
    """From one plain colour to noise: sharp and smooth, coloured and grey."""
    random = np.random.default_rng(0)
    edges = (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)
    for grain, edge, mode in product(_GRAINS, edges, ("RGB", "L", "RGB")):
        cells = random.integers(0, 256, (grain, grain, 3), np.uint8)
        yield Image.fromarray(cells).convert(mode).resize(size, edge)
