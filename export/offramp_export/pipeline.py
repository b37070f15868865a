"""The export, from end to end: load, split, tune, search, fit, write."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from offramp.format.metadata import StageInfo
from offramp_calibrate.evidence import UNKNOWN
from offramp_calibrate.publishing import check_target, publishing
from offramp_calibrate.settings import explain_limits
from offramp_export.lanes.networks import Networks
from offramp_export.loading import Backbones, Location, load, named_exits, specs_of
from offramp_export.options import Options
from offramp_export.plan.detail import with_detail
from offramp_export.plan.fine_tuning import fine_tune
from offramp_export.plan.fitting import FittedPlan
from offramp_export.plan.holdout import check_list_target, holding_out, list_for, write_list
from offramp_export.plan.job import Job
from offramp_export.plan.paper import choose_as_paper
from offramp_export.plan.rejection import with_rejection
from offramp_export.plan.search import choose_fastest
from offramp_export.plan.split import find_split
from offramp_export.write.folder import write_model

log = logging.getLogger(__name__)


def export(
    backbone: Backbones, data: Location | None, out: Location, **settings: Any
) -> tuple[StageInfo, ...]:
    """Write a model folder, and return its stages' metadata.

    `backbone` is one spec, a list of them, or None for the default set. The keyword arguments
    are the options of `offramp export`, as listed by `Options`.
    """
    options = Options(**settings)
    check_target(Path(out))
    if options.holdout:
        check_list_target(list_for(Path(out)))
    with open_job(backbone, data, options, Path(out)) as job:
        plan = make_plan(job)
        job.task.check(plan.choice.evidence.labels, plan.choice.evidence.exits[-1].answers)
        with publishing(Path(out)) as draft:
            stages = write_model(draft, plan)
            if job.held_out:
                write_list(job.held_out, list_for(Path(out)))
    _explain(plan, stages[0])
    return stages


@contextmanager
def open_job(
    backbone: Backbones, data: Location | None, options: Options, out: Path | None = None
) -> Iterator[Job]:
    with load(specs_of(backbone, options), data, options, out) as job:
        # The paper takes every image to be independent. A promise cannot.
        needs_groups = options.fine_tune or options.holdout or job.request.rule.promises
        if options.method != "paper" or needs_groups:
            job = with_groups(job)
        if options.holdout:
            job = holding_out(job, options.holdout)
        if options.chooses_size and not (job.named or job.task.classifier):
            job = with_detail(job)
        for members, votes, allowed in job.guards:  # too few images are reported before any search
            names = ", ".join(job.task.classes[member] for member in members)
            log.info(
                "Of %.0f distinct images of %s, %d may be missed.", votes.sum(), names, allowed
            )
        yield _tuned(job, options) if options.fine_tune else job


def with_groups(job: Job) -> Job:
    split = find_split(job.split.pictures, job.split.labels, job.networks)
    for name in job.task.untestable_classes(split.labels, split.groups):
        log.warning(
            "All images of %r are near-duplicates or share a group, so its accuracy cannot "
            "be estimated. Add images from another source.",
            name,
        )
    return replace(job, split=split)


def make_plan(job: Job) -> FittedPlan:
    choice = choose_as_paper(job) if job.request.method == "paper" else choose_fastest(job)
    plan, share = FittedPlan.of(job, choice), job.request.reject_share
    return with_rejection(plan, share) if share else plan


def _tuned(job: Job, options: Options) -> Job:
    old, rows = job.networks, job.split.first_half(options.seed)
    recipes = {
        fine_tune(job, backbone, rows, options.schedule): recipe
        for backbone, recipe in old.recipes.items()
    }
    named = named_exits(list(recipes), job.task, options)
    networks = Networks(recipes, job.split.pictures, old.pixels, old.device, old.cache, named)
    return replace(job, split=job.split.after_tuning_on(rows), networks=networks, named=named)


def _explain(plan: FittedPlan, stage: StageInfo) -> None:
    """Tell the user what limited the result."""
    split, reference = plan.job.split, plan.choice.reference
    groups = split.groups[split.labels != UNKNOWN]
    if (count := len(set(groups))) < len(groups) and not stage.advice:
        log.info("With near-duplicates taken together, %d images count as %d.", len(groups), count)
    if split.tuned_on.any():
        log.info("Fine-tuning takes half of the images; only the others set thresholds.")
    if plan.job.request.rule.promises and reference.lane.precision != "fp32":
        log.warning(
            "These images cannot show that %s stays within alpha of FP32. As you asked for it, "
            "the promise is held against %s.",
            reference.lane.precision.upper(),
            reference,
        )
    asked = plan.job.request.precision
    if asked not in ("auto", *(exit.lane.precision for exit in plan.exits)):
        log.warning(
            "No stage is in %s: your classifier stays in FP32, and no exit before it pays.",
            asked.upper(),
        )
    for remark in plan.choice.remarks:
        log.info("%s", remark)
    explain_limits(stage)
