"""From a chosen plan to a model folder."""

import math
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from itertools import starmap, zip_longest
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from offramp.devices.executors import open_executor, run_every_stage
from offramp.devices.profiles import chain
from offramp.devices.timing import time_steps
from offramp.format.folder import WEIGHTS, sha256_of, stage_path
from offramp.format.metadata import Origin, StageInfo, known_image
from offramp.format.stage_files import write_stage
from offramp_calibrate.classifiers import KINDS
from offramp_calibrate.evidence import UNKNOWN, Floats
from offramp_calibrate.heads import Head
from offramp_calibrate.record import Record
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import Picture, group_names_of, outlines_of, pixels_of
from offramp_calibrate.settings import calibrated
from offramp_export.lanes.exits import Exit
from offramp_export.plan.costs import blank_stages
from offramp_export.plan.jobs import Choice, Job, exit_outcomes, exit_scores, fit_heads
from offramp_export.write.checks import check_against_heads, rehearsal
from offramp_export.write.heads import head_graph
from offramp_export.write.stages import Ending, from_image, share_weights, stage_graphs

_CHECKED_IMAGES = 32
# Of the scores' usual spread. Other kernels round a few INT8 activations the other way, and the
# layers after them amplify that; a kernel that is wrong moves the scores by their whole spread.
_TOLERANCE = 0.3


def write_model(folder: Path, job: Job, choice: Choice) -> tuple[StageInfo, ...]:
    exits, extractor, classes = choice.exits, job.extractor, job.classes
    options, parts, device = job.options, job.options.parts, job.device
    checked = job.pictures[:: 1 + len(job.pictures) // _CHECKED_IMAGES]
    fitted = fit_heads(job, choice, exits)
    expected = exit_scores(job, choice, fitted, checked)
    graphs = share_weights(plan_graphs(job, choice, fitted), folder)
    paths = [stage_path(folder, number) for number in range(1, len(exits) + 1)]
    for path, graph in zip(paths, graphs, strict=True):
        path.write_bytes(graph)

    executor, restarts = open_executor(paths, device), from_image(exits)
    image = known_image(extractor.recipe.size)
    known = [output.scores[0].tolist() for output in run_every_stage(executor, restarts, [image])]
    origin = Origin(
        backbone=extractor.backbone.name,
        method=options.method,
        head=parts.head,
        reference=str(choice.reference),
        device=device.kind,
        threads=device.threads,
        batch_size=device.batch_size,
        seed=options.seed,
        keeps_head=options.keep_head,
        fine_tuned=options.fine_tune,
        profile=job.profile.summary if job.profile else None,
        offramp_version=version("offramp"),
    )
    shared = partial(
        StageInfo,
        stage_count=len(exits),
        weights_sha256=sha256_of(folder / WEIGHTS),
        classes=classes,
        preprocessing=extractor.recipe,
        batchable=extractor.backbone.batchable,
        origin=origin,
        rule=parts.rule,
        rejects=options.rejects,
        reject_share=options.refused_share,
    )
    drafts = [
        shared(
            stage=index + 1,
            exit=exit.name,
            precision=exit.precision,
            from_image=restarts[index],
            blends=choice.blends[index] > 0,
            known_scores=tuple(known[index]),
            known_tolerance=_tolerance(expected[index], fitted[index]),
        )
        for index, exit in enumerate(exits)
    ]
    stages = calibrated(drafts, choice.evidence, options.alpha)

    stream, count = rehearsal(executor, stages, device)
    whole = Exit(extractor.backbone.cuts[-1], extractor.backbone.size)
    (uncut,) = blank_stages(extractor, [whole], 2)
    every_stage = partial(run_every_stage, executor, restarts, [image] * device.batch_size)
    laps, (total,), (baseline,) = time_steps(
        [every_stage, stream, chain([uncut.SerializeToString()], extractor.recipe.size, device)],
        seconds=1,
    )
    origin = replace(
        origin, backbone_milliseconds=baseline / device.batch_size, model_milliseconds=total / count
    )
    stages = tuple(
        replace(stage, origin=origin, milliseconds=lap / device.batch_size)
        for stage, lap in zip(stages, laps, strict=True)
    )
    for path, graph, stage in zip(paths, graphs, stages, strict=True):
        write_stage(path, graph, stage)
    _record(choice, job.pictures).save(folder, stages[0].export_id)

    images = list(pixels_of(checked, extractor.recipe, device))
    check_against_heads(
        folder, device, images, expected, exit_outcomes(job, choice, expected, checked)
    )
    return stages


def plan_graphs(job: Job, choice: Choice, heads: Sequence[Head | None]) -> list[onnx.ModelProto]:
    endings = starmap(
        Ending, zip_longest(map(head_graph, heads), choice.blends, choice.familiarity)
    )
    confidence = rule_named(job.options.parts.rule).confidence
    return stage_graphs(job.extractor, choice.exits, list(endings), len(job.classes), confidence)


def _tolerance(scores: Floats, head: Head | None) -> float:
    spread = np.std(scores - scores.mean(axis=1, keepdims=True))
    # Any rounding can move one vote from a class to another.
    vote = KINDS[head.kind].vote * math.sqrt(2 / scores.shape[1]) if head else 0
    return _TOLERANCE * float(spread) + vote + 1e-4


def _record(choice: Choice, pictures: Sequence[Picture]) -> Record:
    hashes = np.array([picture.hash for picture in pictures])
    fitted = choice.trainer.labels != UNKNOWN
    names = group_names_of(pictures)
    return Record(
        hashes, outlines_of(pictures), choice.likely_classes, names, fitted, choice.evidence
    )
