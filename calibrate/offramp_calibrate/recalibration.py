"""Set a model's thresholds again, for another alpha or for newly collected images."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from offramp.data.datasets import read_dataset
from offramp.errors import DataError, UsageError
from offramp.format.folder import WEIGHTS, read_folder, read_stages, stage_path
from offramp.format.metadata import StageInfo
from offramp.format.stage_files import write_stage
from offramp.model import Model, load_for_one_job
from offramp_calibrate.copies import find_originals
from offramp_calibrate.duplicates import find_groups
from offramp_calibrate.evaluation import score_every_exit
from offramp_calibrate.evidence import UNKNOWN, Evidence, Integers, Mask, Outcomes
from offramp_calibrate.floors import FloorSpecs, parse_floors, warn_of_few_new, with_floors
from offramp_calibrate.promise import Promise
from offramp_calibrate.publishing import check_target, publishing
from offramp_calibrate.record import Record
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import (
    Picture,
    class_numbers,
    find_unlabelled,
    group_names_of,
    looks_in,
    read_pictures,
)
from offramp_calibrate.settings import calibrated, check_alpha, check_floors_apply, explain_limits
from offramp_calibrate.soundness import check_for_masks

log = logging.getLogger(__name__)


def calibrate(
    model: str | os.PathLike[str],
    alpha: float | None = None,
    data: str | os.PathLike[str] | None = None,
    unlabelled: str | os.PathLike[str] | None = None,
    device: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    include: Sequence[str] = (),
    min_recall: FloorSpecs = (),
) -> tuple[StageInfo, ...]:
    """Rewrite the model's thresholds in place, and return its stages' new metadata.

    Floors on recall stay, unless `min_recall` gives others.
    """
    folder = Path(model)
    with publishing(folder, _check_model) as draft:  # first, so two calibrations never interleave
        stages, graphs = read_folder(folder)
        alpha = stages[0].alpha if alpha is None else alpha
        check_alpha(alpha)
        record, first = Record.load(folder, stages[0]), stages[0]
        floors = parse_floors(min_recall, first.classes) if min_recall else first.floors
        if floors:
            check_floors_apply(first.rule, first.rejects, record.evidence.mimics_classifier)
        if floors and not (record.evidence.last_is_reference or first.floors):
            log.warning(
                "This model does not hold its reference, so with a floor alpha counts against its "
                "last exit. An export with --min-recall keeps the reference."
            )
        if data is not None or unlabelled is not None:
            opened = load_for_one_job(folder, device, threads, batch_size)
            labelled = None
            if data is not None:
                labelled = read_dataset(data, "calibrate", include, opened.classes)
            if labelled and record.evidence.mimics_classifier:  # the classifier gives the labels
                labelled = replace(labelled, labels=[opened.classes[0]] * len(labelled.labels))
            others = find_unlabelled(unlabelled, include)
            pictures = read_pictures(labelled, others, opened.recipe, opened.device)
            check_for_masks(pictures)
            record = _with_pictures(record, opened, pictures, alpha)
        if rule_named(stages[0].rule).promises:
            _check_reach(with_floors(record.evidence, floors, first.classes)[0], stages, alpha)
        elif rule_named(stages[0].rule).is_fixed:
            log.warning("The threshold is fixed, so it stays. Export with another --threshold.")
        elif unlabelled is not None:
            log.warning(
                "The rule %s needs labels, so unlabelled images change nothing.", stages[0].rule
            )
        warn_of_few_new(floors, first.classes, record.evidence)
        stages = calibrated(stages, record, alpha, floors)
        for stage, (graph, _) in zip(stages, graphs, strict=True):
            write_stage(stage_path(draft, stage.stage), graph, stage)
        (draft / WEIGHTS).write_bytes(graphs[0].weights)
        record.save(draft, stages[0].export_id)
    explain_limits(stages[0])
    return stages


def _check_model(folder: Path) -> None:
    read_stages(folder)
    check_target(folder)


def _check_reach(evidence: Evidence, stages: Sequence[StageInfo], alpha: float) -> None:
    """The alpha that a model has is never refused: closing its early exits is the best there is."""
    promise = Promise(evidence, alpha, rule_named(stages[0].rule).forgives)
    if alpha < stages[0].alpha and not promise.is_within_reach:
        raise UsageError(
            f"The last exit alone may lose {promise.last_exit_loss().bound:.4f} against the "
            "reference, and no threshold can mend that. "
            f"Use a larger alpha, or export again with --alpha {alpha:g}."
        )
    if len(stages) == 1:
        log.info("This model has one exit, so it has no threshold. Export again to gain exits.")


def with_new_images(
    old: Evidence,
    labels: Integers,
    groups: Integers,
    exits: Sequence[Outcomes],
    alpha: float,
    given_again: Mask | bool = False,
    altered: bool = False,
) -> Evidence:
    """The new images become the newest, on which thresholds must hold by themselves.

    So do the old ones that are `given_again`, and the newest so far if they were too few.
    """
    staying, previous = np.zeros(len(old.labels), bool) | given_again, old.newest
    if old.newest is not None and Promise(old, alpha).lacks_new_images:
        staying, previous = staying | old.newest, old.previous
    return replace(
        old,
        labels=np.concatenate([old.labels, labels]),
        groups=np.concatenate([old.groups, old.groups.max() + 1 + groups]),
        reference=np.concatenate([old.reference, np.full(len(labels), UNKNOWN)]),
        exits=[Outcomes.join(pair) for pair in zip(old.exits, exits, strict=True)],
        newest=np.concatenate([staying, np.ones(len(labels), bool)]),
        previous=None if previous is None else np.pad(previous, (0, len(labels))),
        rounds=np.append(old.added_in, np.full(len(labels), old.added_in.max() + 1)),
        altered=np.append(np.broadcast_to(old.altered, staying.shape), [altered] * len(labels)),
    )


def _with_pictures(
    record: Record, model: Model, pictures: Sequence[Picture], alpha: float
) -> Record:
    old, known = record.evidence, set(record.hashes.tolist())
    labels = class_numbers([picture.label for picture in pictures], model.classes)
    given_again = _added_earlier(record, pictures)
    unseen = np.array([picture.hash not in known for picture in pictures], bool)
    pictures = [picture for picture in pictures if picture.hash not in known]
    if not pictures:
        raise DataError("The model has already met every one of these images. Give new ones.")
    exits = score_every_exit(model, pictures, kept=old.exits[0].scores.shape[1])
    labels = exits[-1].answers if old.mimics_classifier else labels[unseen]

    classes = np.concatenate(
        [record.classes, np.where(labels == UNKNOWN, exits[-1].answers, labels)]
    )
    sketches = np.vstack([record.sketches, record.sketches_of(pictures)])
    names = np.concatenate([record.group_names, group_names_of(pictures)])
    named = [frozenset(name.split()) for name in names.tolist()]
    originals, altered = find_originals(pictures)
    groups = find_groups(classes, sketches, named, originals=originals)
    before, groups = np.split(groups, [len(record.hashes)])
    new = ~np.isin(groups, before)
    if skipped := len(unseen) - np.count_nonzero(new):
        log.info("Left out %d images that the model has met, or near-duplicates of those.", skipped)

    kept = np.concatenate([np.ones(len(record.hashes), bool), new])
    if not new.any():
        return record
    exits = [exit.take(new) for exit in exits]
    evidence = with_new_images(old, labels[new], groups[new], exits, alpha, given_again, altered)
    hashes = np.concatenate([record.hashes, [picture.hash for picture in pictures]])
    fitted = np.concatenate([record.fitted, np.zeros(len(pictures), bool)])
    images = hashes[kept], sketches[kept], classes[kept], names[kept], fitted[kept]
    looks = np.vstack([record.looks, looks_in(list(compress(pictures, new)))])
    return Record(*images, evidence, looks, record.has_outlines)


def _added_earlier(record: Record, pictures: Sequence[Picture]) -> Mask:
    """The rows of the evidence that an earlier calibration added from these same pictures."""
    rows = record.evidence.reference == UNKNOWN
    hashes = record.hashes[len(record.hashes) - np.count_nonzero(rows) :]  # both end with them
    rows[rows.copy()] = np.isin(hashes, [picture.hash for picture in pictures])
    return np.asarray(rows)
