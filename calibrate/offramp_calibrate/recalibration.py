"""Set a model's thresholds again, for another alpha or for newly collected images."""

import logging
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from offramp.datasets import read_dataset
from offramp.devices import choose_device
from offramp.errors import DataError, UsageError
from offramp.folder import WEIGHTS, read_folder, stage_path
from offramp.metadata import StageInfo
from offramp.model import Model
from offramp.stage_files import read_stage, write_stage
from offramp_calibrate.duplicates import find_groups
from offramp_calibrate.evaluation import score_every_exit
from offramp_calibrate.evidence import UNKNOWN, Evidence, Outcomes
from offramp_calibrate.promise import Promise
from offramp_calibrate.publishing import check_target, publishing
from offramp_calibrate.record import Record
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import (
    Picture,
    class_numbers,
    group_names_of,
    outlines_of,
    read_pictures,
)
from offramp_calibrate.settings import (
    calibrated,
    check_alpha,
    explain_rule,
    explain_shortage,
    find_thresholds,
)

log = logging.getLogger(__name__)


def calibrate(
    model: str | os.PathLike[str],
    alpha: float | None = None,
    data: str | os.PathLike[str] | None = None,
    unlabelled: str | os.PathLike[str] | None = None,
    device: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
) -> tuple[StageInfo, ...]:
    """Rewrite the model's thresholds in place, and return its stages' new metadata."""
    folder = Path(model)
    with publishing(folder, _check_model) as draft:  # first, so two calibrations never interleave
        stages = read_folder(folder)
        alpha = stages[0].alpha if alpha is None else alpha
        check_alpha(alpha)
        record = Record.load(folder, stages[0])
        if data is not None or unlabelled is not None:
            opened = Model(folder, choose_device(device, threads, batch_size, folder))
            labelled = None if data is None else read_dataset(data, "calibrate")
            if labelled and record.evidence.mimics_classifier:  # the classifier gives the labels
                labelled = replace(labelled, labels=[opened.classes[0]] * len(labelled.labels))
            pictures = read_pictures(labelled, unlabelled, opened.recipe, opened.device)
            record = _with_pictures(record, opened, pictures)
        if rule_named(stages[0].rule).promises:
            _check_reach(record.evidence, stages, alpha)
        elif "=" in stages[0].rule or stages[0].rule == "fixed":
            log.warning("The threshold is fixed, so it stays. Export with another --threshold.")
        elif unlabelled is not None:
            log.warning(
                "The rule %s needs labels, so unlabelled images change nothing.", stages[0].rule
            )
        stages = calibrated(stages, record.evidence, alpha)
        for stage in stages:
            graph, _ = read_stage(stage_path(folder, stage.stage))
            write_stage(stage_path(draft, stage.stage), graph, stage)
        shutil.copyfile(folder / WEIGHTS, draft / WEIGHTS)
        record.save(draft, stages[0].export_id)
    explain_rule(stages[0])
    return stages


def _check_model(folder: Path) -> None:
    read_folder(folder)
    check_target(folder)


def _check_reach(evidence: Evidence, stages: Sequence[StageInfo], alpha: float) -> None:
    bound = Promise(evidence).loss([], [])[1]
    if bound > alpha:
        raise UsageError(
            f"The last exit alone may lose {bound:.4f} against the reference, and no threshold "
            f"can mend that. Use a larger alpha, or export again with --alpha {alpha:g}."
        )
    if len(stages) == 1:
        log.info("This model has one exit, so it has no threshold. Export again to gain exits.")
    else:
        explain_shortage(evidence, len(stages), alpha)
    rule = stages[0].rule
    if find_thresholds(evidence, rule, alpha) != rule_named(rule).thresholds(evidence, alpha):
        log.warning(
            "The images added since the export differ from the earlier ones: they lose more than "
            "alpha. The thresholds are now set on them; an export with them would be faster."
        )


def _with_pictures(record: Record, model: Model, pictures: Sequence[Picture]) -> Record:
    old, known = record.evidence, set(record.hashes.tolist())
    labels = class_numbers([picture.label for picture in pictures], model.classes)
    unseen = np.array([picture.hash not in known for picture in pictures], bool)
    pictures = [picture for picture in pictures if picture.hash not in known]
    if not pictures:
        raise DataError("The model has already met every one of these images. Give new ones.")
    exits = score_every_exit(model, pictures)
    labels = exits[-1].answers if old.mimics_classifier else labels[unseen]

    classes = np.concatenate(
        [record.classes, np.where(labels == UNKNOWN, exits[-1].answers, labels)]
    )
    outlines = np.vstack([record.outlines, outlines_of(pictures)])
    names = np.concatenate([record.group_names, group_names_of(pictures)])
    groups = find_groups(classes, outlines, [frozenset(name.split()) for name in names.tolist()])
    before, groups = np.split(groups, [len(record.hashes)])
    new = ~np.isin(groups, before)
    if skipped := len(unseen) - np.count_nonzero(new):
        log.info("Left out %d images that the model has met, or near-duplicates of those.", skipped)

    kept = np.concatenate([np.ones(len(record.hashes), bool), new])
    evidence = Evidence(
        labels=np.concatenate([old.labels, labels[new]]),
        groups=np.concatenate([old.groups, old.groups.max() + 1 + groups[new]]),
        reference=np.concatenate([old.reference, np.full(new.sum(), UNKNOWN)]),
        exits=[Outcomes.join([a, b.take(new)]) for a, b in zip(old.exits, exits, strict=True)],
        last_is_reference=old.last_is_reference,
        mimics_classifier=old.mimics_classifier,
    )
    hashes = np.concatenate([record.hashes, [picture.hash for picture in pictures]])
    fitted = np.concatenate([record.fitted, np.zeros(len(pictures), bool)])
    return Record(hashes[kept], outlines[kept], classes[kept], names[kept], fitted[kept], evidence)
