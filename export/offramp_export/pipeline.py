"""The export, from end to end."""

import logging
import os
from collections.abc import Sequence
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
from offramp_export.classifier import class_names, classifier_cut
from offramp_export.exits import Exit, parse_exits
from offramp_export.features import Extractor
from offramp_export.options import Options, parse_size
from offramp_export.paper import choose_as_paper
from offramp_export.preprocessing import make_recipe
from offramp_export.selection import Choice, Selection

log = logging.getLogger(__name__)


def export(
    backbone: str | os.PathLike[str],
    data: str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    **settings: Any,
) -> tuple[StageInfo, ...]:
    """Write a model folder, and return its stages' metadata.

    The keyword arguments are the options of `offramp export`, as listed by `Options`.
    """
    options = Options(**settings)
    if data is None and not (options.keep_head and options.unlabelled):
        raise UsageError("Give labelled images with --data, or use --keep-head with --unlabelled.")
    check_target(Path(out))
    target = choose_device(options.device, options.threads, options.batch_size or 1)
    # --threads and --batch-size describe where the model will run; the export uses all it has.
    here = choose_device(target.kind)
    dataset = None if data is None else read_dataset(data, "fit")
    if dataset and not options.keep_head:
        check_trainable(dataset.labels)

    network = load_backbone(os.fspath(backbone), parse_size(options.input_size))
    target = target if network.batchable else replace(target, batch_size=1)
    recipe = make_recipe(
        network, options.preprocess, options.mean, options.std, options.channel_order, options.fit
    )
    classifier = Exit(classifier_cut(network), network.size) if options.keep_head else None
    named = _named_exits(network, options, classifier)
    if classifier:
        classes = class_names(classifier.cut, options.classes)
        dataset = dataset and replace(dataset, labels=[""] * len(dataset.labels))
    pictures = read_pictures(dataset, options.unlabelled, recipe, here)

    with open_cache() as cache, threadpool_limits(here.threads):
        inner_cuts = [exit.cut for exit in named if not exit.cut.ends_block]
        extractor = Extractor(
            network, recipe, options.parts.pooling, here, cache, pictures, inner_cuts
        )
        if classifier:
            selection = Selection(extractor, options, target, len(classes), named, classifier)
            labels = _own_answers(selection, classifier, pictures)
        else:
            assert dataset
            classes = tuple(dataset.classes)
            selection = Selection(extractor, options, target, len(classes), named)
            labels = _given_labels(pictures, classes)
        log.info("%d images in %d classes.", len(pictures), len(classes))
        if options.method == "paper":
            choice = choose_as_paper(extractor, options, named, pictures, labels)
        else:
            choice = selection.choose(pictures, labels)
        with publishing(Path(out)) as draft:
            stages = write_model(draft, choice, extractor, pictures, classes, options, target)
    _explain(choice, options, classes)
    return stages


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


def _own_answers(selection: Selection, classifier: Exit, pictures: Sequence[Picture]) -> Integers:
    if not pictures:
        raise DataError("None of the images could be read.")
    # One pass gives the features of the whole lane too.
    selection.extractor.extract(selection.reference_lane(), pictures)
    answers: Integers = selection.extractor.read(classifier, pictures).argmax(axis=1)
    if len(set(answers)) < 2:
        raise DataError(
            "The classifier gives every image the same answer, so there is nothing to learn. "
            "Check --preprocess, or add more varied images."
        )
    return answers


def _explain(choice: Choice, options: Options, classes: Sequence[str]) -> None:
    """Tell the user what limited the result."""
    labelled = choice.trainer.labels != UNKNOWN
    labels, groups = choice.trainer.labels[labelled], choice.trainer.groups[labelled]
    if (count := len(set(groups))) < len(groups):
        log.info(
            "With near-duplicates left out together, %d images count as %d.", len(groups), count
        )
    for label in np.unique(labels) if not options.keep_head else ():
        if len(set(groups[labels == label])) == 1:
            log.warning(
                "All images of %r are near-duplicates or share a group, so its accuracy cannot "
                "be estimated. Add images from another source.",
                classes[label],
            )
    if RULES[options.parts.rule].promises:
        explain_shortage(choice.evidence, max(2, len(choice.exits)), options.alpha)
        if choice.reference.precision != "fp32":
            log.warning(
                "These images cannot show that %s stays within alpha of FP32. As you asked for "
                "it, the promise is held against %s.",
                choice.reference.precision.upper(),
                choice.reference,
            )
