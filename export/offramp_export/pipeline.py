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

from offramp.datasets import check_trainable, read_dataset
from offramp.devices import choose_device
from offramp.errors import DataError, UsageError
from offramp.metadata import StageInfo
from offramp_calibrate.evidence import UNKNOWN, Integers
from offramp_calibrate.publishing import check_target, publishing
from offramp_calibrate.rules import RULES
from offramp_calibrate.samples import Picture, class_numbers, read_pictures
from offramp_calibrate.settings import explain_shortage
from offramp_export.assembly import write_model
from offramp_export.backbones import Backbone, load_backbone
from offramp_export.cache import open_cache
from offramp_export.candidates import reference_lane
from offramp_export.classifier import class_names, classifier_cut
from offramp_export.exits import Exit, parse_exits
from offramp_export.features import Extractor
from offramp_export.jobs import Choice, Job
from offramp_export.options import Options, parse_size
from offramp_export.paper import choose_as_paper
from offramp_export.preprocessing import make_recipe
from offramp_export.selection import choose_fastest

log = logging.getLogger(__name__)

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
        choice = choose_as_paper(job) if options.method == "paper" else choose_fastest(job)
        with publishing(Path(out)) as draft:
            stages = write_model(draft, job, choice)
    _explain(job, choice)
    return stages


@contextmanager
def open_job(spec: Location, data: Location | None, options: Options) -> Iterator[Job]:
    """Read and check the inputs, the quick ones first."""
    if data is None and not (options.keep_head and options.unlabelled):
        raise UsageError("Give labelled images with --data, or use --keep-head with --unlabelled.")
    wants_cpu = options.device == "auto" and options.parts.precision == "int8"
    target = choose_device(
        "cpu" if wants_cpu else options.device, options.threads, options.batch_size or 1
    )
    # --threads and --batch-size describe where the model will run; the export uses all it has.
    here = choose_device(target.kind)
    dataset = None if data is None else read_dataset(data, "fit")
    if dataset and not options.keep_head:
        check_trainable(dataset.labels)

    backbone = load_backbone(os.fspath(spec), parse_size(options.input_size))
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

    with open_cache() as cache, threadpool_limits(here.threads):
        inner_cuts = [exit.cut for exit in named if not exit.cut.ends_block]
        pooling = options.parts.pooling
        extractor = Extractor(backbone, recipe, pooling, here, cache, pictures, inner_cuts)
        if classifier:
            extractor.extract(reference_lane(backbone, named, classifier), pictures)
            labels = _own_answers(extractor, classifier, pictures)
        else:
            labels = _given_labels(pictures, classes)
        yield Job(options, target, extractor, pictures, labels, classes, named, classifier)


def _named_exits(backbone: Backbone, options: Options, classifier: Exit | None) -> list[Exit]:
    if options.exits is None:
        return []
    named = parse_exits(backbone, options.exits)
    if classifier is None:
        return named
    if named[-1] == Exit(backbone.cuts[-1], backbone.size):
        return [*named[:-1], classifier]
    return [*named, classifier]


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


def _explain(job: Job, choice: Choice) -> None:
    """Tell the user what limited the result."""
    labelled = job.labels != UNKNOWN
    labels, groups = job.labels[labelled], choice.trainer.groups[labelled]
    if (count := len(set(groups))) < len(groups):
        log.info("With near-duplicates taken together, %d images count as %d.", len(groups), count)
    for label in () if job.classifier else np.unique(labels):
        if len(set(groups[labels == label])) == 1:
            log.warning(
                "All images of %r are near-duplicates or share a group, so its accuracy cannot "
                "be estimated. Add images from another source.",
                job.classes[label],
            )
    if RULES[job.options.parts.rule].promises:
        explain_shortage(choice.evidence, max(2, len(choice.exits)), job.options.alpha)
        if choice.reference.precision != "fp32":
            log.warning(
                "These images cannot show that %s stays within alpha of FP32. As you asked for "
                "it, the promise is held against %s.",
                choice.reference.precision.upper(),
                choice.reference,
            )
