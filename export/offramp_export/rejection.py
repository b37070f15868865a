"""Make a chosen plan refuse images of none of its classes."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.errors import DataError
from offramp_calibrate.evidence import UNKNOWN, Floats
from offramp_calibrate.familiarity import early_gate, fit_familiarity, refusal_threshold
from offramp_calibrate.promise import images_needed
from offramp_calibrate.samples import read_pictures
from offramp_export.jobs import Choice, Job, exit_outcomes, exit_scores, fit_heads, pooled_features

_GRAINS = (1, 2, 4, 8, 16, 32, 64, 128)  # cells a side


def refusing_strangers(job: Job, choice: Choice, share: float) -> Choice:
    """The last exit reports familiarity, and the others answer only what is familiar to them.

    Two kinds of image stand in for strangers, if the last exit refuses them: the odd ones among
    the known, for near misses, and random patterns, to which a shallow exit can be blind.
    """
    evidence = choice.evidence
    known = evidence.labels != UNKNOWN  # there may be strangers among the unlabelled
    if known.sum() < (needed := images_needed(1, share)):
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

    samples = [
        [own[known] for own in values],
        _on_patterns(job, replace(choice, familiarity=measures)),
    ]
    refusal = refusal_threshold(values[-1][known], share)
    for index, measure in enumerate(measures[:-1]):
        stand_ins = [sample[index][sample[-1] <= refusal] for sample in samples]
        measures[index] = measure._replace(gate=early_gate(values[index][known], stand_ins, share))
    exits = [
        replace(outcomes, confidence=measure.confidence(outcomes.confidence, own))
        for outcomes, measure, own in zip(evidence.exits, measures, values, strict=True)
    ]
    return replace(choice, evidence=replace(evidence, exits=exits), familiarity=measures)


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
