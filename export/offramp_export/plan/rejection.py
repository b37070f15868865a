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
from offramp_calibrate.familiarity import Familiarity, fit_familiarity, with_gates
from offramp_export.lanes.exits import Exit, whole
from offramp_export.plan.fitting import FittedPlan, Vetting

_GRAINS = (1, 2, 4, 8, 16, 32, 64, 128)  # cells a side


def with_rejection(plan: FittedPlan, share: float) -> FittedPlan:
    job, choice, evidence = plan.job, plan.choice, plan.choice.evidence
    known = evidence.labels != UNKNOWN  # some of the unlabelled images may be of no class
    if known.sum() < (needed := math.ceil(1 / share - 1 - 1e-9)):
        raise DataError(
            f"To refuse at most {share:.1%} of the known images takes {needed} of them, "
            f"and there are {known.sum()} to spare. Add labelled images, or raise --reject-share."
        )
    # A classifier's scores say little of an image of no class, so its input is judged instead.
    judged = [whole(x.lane, "grid") if x.is_classifier else x for x in plan.exits]
    measures, values = [], []
    for exit, outcomes in zip(judged, evidence.exits, strict=True):
        features, best = job.features.of(exit, job.split.pictures), outcomes.scores[:, 0]
        measure, familiarity = fit_familiarity(choice.trainer, features, choice.rows, best)
        measures.append(measure)
        values.append(familiarity)

    of_patterns = _on_patterns(_vetted(plan, measures, judged))
    evidence, measures = with_gates(evidence, measures, values, of_patterns, share)
    return replace(_vetted(plan, measures, judged), choice=replace(choice, evidence=evidence))


def _vetted(plan: FittedPlan, measures: list[Familiarity], judged: list[Exit]) -> FittedPlan:
    stages = zip(plan.stages, map(Vetting, measures, judged, strict=True), strict=True)
    return replace(plan, stages=[stage._replace(vetting=vetting) for stage, vetting in stages])


def _on_patterns(plan: FittedPlan) -> list[Floats]:
    """Each exit's familiarity with random patterns."""
    pixels = plan.job.networks.pixels
    with tempfile.TemporaryDirectory() as folder:
        for number, pattern in enumerate(_patterns(pixels.size[::-1])):
            pattern.save(Path(folder, f"{number}.bmp"))
        pictures = pixels.read(None, sorted(Path(folder).iterdir()))
    return [each.confidence for each in plan.outcomes(pictures)]


def _patterns(size: tuple[int, int]) -> Iterator[Image.Image]:
    """From one plain colour to noise: sharp and smooth, coloured and grey."""
    random = np.random.default_rng(0)
    edges = (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)
    for grain, edge, mode in product(_GRAINS, edges, ("RGB", "L", "RGB")):
        cells = random.integers(0, 256, (grain, grain, 3), np.uint8)
        yield Image.fromarray(cells).convert(mode).resize(size, edge)
