"""From a chosen plan to a model folder."""

import math
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from offramp.devices.executors import open_executor, run_every_stage
from offramp.format.folder import WEIGHTS, sha256_of, stage_path
from offramp.format.metadata import Origin, StageInfo, known_image
from offramp.format.stage_files import write_stage
from offramp_calibrate.classifiers import KINDS
from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats
from offramp_calibrate.heads import Head
from offramp_calibrate.record import Record
from offramp_calibrate.samples import group_names_of, looks_in
from offramp_calibrate.settings import calibrated
from offramp_calibrate.sketches import stacked
from offramp_export.lanes.exits import from_image
from offramp_export.plan.fitting import FittedPlan
from offramp_export.plan.split import Split
from offramp_export.write.checking import check_against_heads
from offramp_export.write.speeds import with_speeds
from offramp_export.write.stages import plan_graphs, share_weights

_CHECKED_IMAGES = 32
# Of the scores' usual spread. Other kernels round a few INT8 activations the other way, and the
# layers after them amplify that; a kernel that is wrong moves the scores by their whole spread.
_TOLERANCE = 0.3


def write_model(folder: Path, plan: FittedPlan) -> tuple[StageInfo, ...]:
    job, choice, exits = plan.job, plan.choice, plan.exits
    request, device, networks, pictures = job.request, job.device, job.networks, job.split.pictures
    checked = pictures[:: 1 + len(pictures) // _CHECKED_IMAGES]
    expected = plan.scores(checked)
    graphs = share_weights(plan_graphs(plan), folder)
    paths = [stage_path(folder, number) for number in range(1, len(exits) + 1)]
    for path, graph in zip(paths, graphs, strict=True):
        path.write_bytes(graph)

    # Known scores are the CPU's, or a GPU's wrong kernel would become the right answer.
    restarts, image = from_image(exits), known_image(networks.pixels.size)
    on_cpu = open_executor(paths, cpu := replace(device, kind="cpu"))
    known = [output.scores[0].tolist() for output in run_every_stage(on_cpu, restarts, [image])]
    matches_classifier = job.task.classifier and not job.task.mimics_classifier
    origin = Origin(
        backbone=", ".join(dict.fromkeys(exit.backbone.name for exit in exits)),
        method=request.method,
        head=request.head,
        reference=str(choice.reference),
        device=device.kind,
        threads=device.threads,
        batch_size=device.batch_size,
        seed=request.seed,
        keeps_head=job.task.classifier is not None,
        classifier_accuracy=choice.evidence.reference_accuracy if matches_classifier else None,
        fine_tuned=bool(job.split.tuned_on.any()),
        profile=job.profile.summary if job.profile else None,
        offramp_version=version("offramp"),
    )
    shared = partial(
        StageInfo,
        stage_count=len(exits),
        weights_sha256=sha256_of(folder / WEIGHTS),
        classes=job.task.classes,
        batchable=all(exit.backbone.batchable for exit in exits),
        origin=origin,
        rule=request.rule_name,
        rejects=request.rejects,
        reject_share=request.reject_share,
    )
    drafts = [
        shared(
            stage=index + 1,
            exit=exit.name,
            preprocessing=networks.recipes[exit.backbone],
            precision=exit.lane.precision,
            pooling=exit.pooling,
            from_image=restarts[index],
            blends=blend > 0,
            known_scores=tuple(known[index]),
            known_tolerance=_tolerance(expected[index], head),
        )
        for index, (exit, head, blend, _) in enumerate(plan.stages)
    ]
    record = _record(job.split, choice.evidence)
    executor = on_cpu if device == cpu else open_executor(paths, device, always_full=True)
    stages = with_speeds(calibrated(drafts, record, request.alpha, job.floors), plan, executor)
    del executor, on_cpu  # the checks open sessions of their own
    for path, graph, stage in zip(paths, graphs, stages, strict=True):
        write_stage(path, graph, stage)
    record.save(folder, stages[0].export_id)

    images = [networks.pixels[picture] for picture in checked]
    outcomes = plan.outcomes(checked)
    for each in dict.fromkeys([device, cpu]):
        check_against_heads(folder, each, images, expected, outcomes)
    return stages


def _tolerance(scores: Floats, head: Head | None) -> float:
    spread = np.std(scores - scores.mean(axis=1, keepdims=True))
    # Any rounding can move one vote from a class to another.
    vote = KINDS[head.kind].vote * math.sqrt(2 / scores.shape[1]) if head else 0
    return _TOLERANCE * float(spread) + vote + 1e-4


def _record(split: Split, evidence: Evidence) -> Record:
    hashes = np.array([picture.hash for picture in split.pictures])
    signatures = stacked(picture.signature for picture in split.pictures)
    names, fitted = group_names_of(split.pictures), split.labels != UNKNOWN
    return Record(
        hashes, signatures, split.likely_classes, names, fitted, evidence, looks_in(split.pictures)
    )
