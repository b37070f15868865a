"""The export, from end to end."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from offramp.data.datasets import check_trainable, read_dataset
from offramp.devices.choosing import choose_device
from offramp.errors import DataError, UsageError
from offramp.format.metadata import StageInfo
from offramp_calibrate.evidence import UNKNOWN, Integers
from offramp_calibrate.publishing import check_target, publishing
from offramp_calibrate.rules import rule_named
from offramp_calibrate.samples import Picture, class_numbers, read_pictures
from offramp_calibrate.settings import explain_limits
from offramp_export.backbones.backbone import Backbone, load_backbone
from offramp_export.backbones.classifier import class_names, classifier_cut
from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.lanes.cache import open_cache
from offramp_export.lanes.exits import Exit, parse_exits
from offramp_export.lanes.features import Extractor
from offramp_export.lanes.slicing import feature_count
from offramp_export.options import Options, parse_size
from offramp_export.plan.candidates import reference_lane, spaced_exits
from offramp_export.plan.fine_tuning import check_tunable, fine_tune
from offramp_export.plan.jobs import Choice, Job
from offramp_export.plan.paper import choose_as_paper
from offramp_export.plan.rejection import refusing_strangers
from offramp_export.plan.search import choose_fastest
from offramp_export.plan.targets import check_same_network, open_profile, target_device
from offramp_export.write.folder import write_model

log = logging.getLogger(__name__)

_MOST_UNPOOLED_BYTES = 2e9
Location = str | os.PathLike[str]


def export(
    backbone: Location, data: Location | None, out: Location, **settings: Any
) -> tuple[StageInfo, ...]:
    """Write a model folder, and return its stages' metadata.

    The keyword arguments are the options of `offramp export`, as listed by `Options`.
    """
    options = Options(**settings)
    check_target(Path(out))
    with open_job(backbone, data, options) as job:
        choice = choose(job)
        with publishing(Path(out)) as draft:
            stages = write_model(draft, job, choice)
    _explain(job, choice, stages[0])
    return stages


def choose(job: Job) -> Choice:
    choice = choose_as_paper(job) if job.options.method == "paper" else choose_fastest(job)
    share = job.options.refused_share
    return refusing_strangers(job, choice, share) if share else choice


@contextmanager
def open_job(spec: Location, data: Location | None, options: Options) -> Iterator[Job]:
    """Read and check the inputs, the quick ones first, and fine-tune if that is asked for."""
    spec = os.fspath(spec)
    if data is None and not (options.keep_head and options.unlabelled):
        raise UsageError("Give labelled images with --data, or use --keep-head with --unlabelled.")
    if options.fine_tune:
        check_tunable(spec)
    profile = None if options.profile is None else open_profile(Path(options.profile), options)
    target = target_device(options, profile)
    # --threads and --batch-size describe where the model will run; the export uses all it has.
    here = choose_device(target.kind)
    dataset = None if data is None else read_dataset(data, "fit")
    if dataset and not options.keep_head:
        check_trainable(dataset.labels)

    backbone = load_backbone(spec, parse_size(options.input_size))
    if profile:
        check_same_network(profile, backbone)
    target = target if backbone.batchable else replace(target, batch_size=1)
    recipe = make_recipe(
        backbone, options.preprocess, options.mean, options.std, options.channel_order, options.fit
    )
    classifier = Exit(classifier_cut(backbone), backbone.size) if options.keep_head else None
    named = _named_exits(backbone, options, classifier)
    classes = tuple(dataset.classes if dataset else ())
    if classifier:
        classes = class_names(classifier.cut, options.classes)
        dataset = dataset and replace(dataset, labels=[""] * len(dataset.labels))
    pictures = read_pictures(dataset, options.unlabelled, recipe, here)
    if not pictures:
        raise DataError("None of the images could be read.")
    log.info("%d images, %d classes.", len(pictures), len(classes))
    if options.parts.pooling == "none":
        _check_unpooled_size(backbone, named, len(pictures))

    with open_cache() as cache, threadpool_limits(here.threads):

        def extractor_of(backbone: Backbone, named: Sequence[Exit]) -> Extractor:
            inner = [exit.cut for exit in named if not exit.cut.ends_block]
            return Extractor(backbone, recipe, options.parts.pooling, here, cache, pictures, inner)

        extractor = extractor_of(backbone, named)
        if classifier:
            extractor.extract(reference_lane(backbone, named, classifier), pictures)
            labels = _own_answers(extractor, classifier, pictures)
        else:
            labels = _given_labels(pictures, classes)
        job = Job(options, target, extractor, pictures, labels, classes, named, classifier, profile)
        if options.fine_tune:
            backbone, seen = fine_tune(spec, job, cache)
            named, hashes = _named_exits(backbone, options, None), frozenset(x.hash for x in seen)
            job = replace(
                job, extractor=extractor_of(backbone, named), named=named, tuned_on=hashes
            )
        yield job


def _named_exits(backbone: Backbone, options: Options, classifier: Exit | None) -> list[Exit]:
    if options.exits is not None:
        named = parse_exits(backbone, options.exits)
    elif options.parts.pooling == "none":  # dozens of whole feature maps are too much to screen
        named = spaced_exits(backbone)
    else:
        return []
    if classifier is None:
        return named
    if named[-1] == Exit(backbone.cuts[-1], backbone.size):
        return [*named[:-1], classifier]
    return [*named, classifier]


def _check_unpooled_size(backbone: Backbone, exits: Sequence[Exit], images: int) -> None:
    for exit in exits:
        size = 4 * images * feature_count(backbone, exit.cut, exit.size, "none")
        if size > _MOST_UNPOOLED_BYTES:
            raise UsageError(
                f"This rule does not pool, so the features at {exit.name} would take "
                f"{size / 1e9:.0f} GB of memory. Use fewer images, or deeper or smaller --exits."
            )


def _given_labels(pictures: Sequence[Picture], classes: Sequence[str]) -> Integers:
    labels = [picture.label for picture in pictures if picture.label is not None]
    if lost := sorted(set(classes) - set(labels)):
        raise DataError(f"No image of the class {lost[0]!r} could be read.")
    check_trainable(labels)
    return class_numbers([picture.label for picture in pictures], classes)


def _own_answers(extractor: Extractor, classifier: Exit, pictures: Sequence[Picture]) -> Integers:
    answers: Integers = extractor.read(classifier, pictures).argmax(axis=1)
    if len(set(answers)) < 2:
        raise DataError(
            "The classifier gives every image the same answer, so there is nothing to learn. "
            "Check --preprocess, or add more varied images."
        )
    return answers


def _explain(job: Job, choice: Choice, stage: StageInfo) -> None:
    """Tell the user what limited the result."""
    labelled = job.labels != UNKNOWN
    labels, groups = job.labels[labelled], choice.trainer.groups[labelled]
    if (count := len(set(groups))) < len(groups) and not stage.advice:
        log.info("With near-duplicates taken together, %d images count as %d.", len(groups), count)
    for label in () if job.classifier else np.unique(labels):
        if len(set(groups[labels == label])) == 1:
            log.warning(
                "All images of %r are near-duplicates or share a group, so its accuracy cannot "
                "be estimated. Add images from another source.",
                job.classes[label],
            )
    if job.tuned_on:
        log.info("Fine-tuning takes half of the images; only the others set thresholds.")
    if rule_named(job.options.parts.rule).promises and choice.reference.precision != "fp32":
        log.warning(
            "These images cannot show that %s stays within alpha of FP32. As you asked for it, "
            "the promise is held against %s.",
            choice.reference.precision.upper(),
            choice.reference,
        )
    explain_limits(stage)
