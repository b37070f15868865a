"""Read and check an export's inputs, the quick ones first."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs
from threadpoolctl import threadpool_limits

from offramp.data.datasets import read_dataset
from offramp.devices.choosing import choose_device
from offramp.errors import DataError, UsageError
from offramp.files import naming_the_disk
from offramp_calibrate.floors import parse_floors
from offramp_calibrate.samples import find_unlabelled
from offramp_calibrate.settings import check_floors_apply
from offramp_calibrate.soundness import check_for_masks
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.preprocessing import at_one_size, framing_for, make_recipe
from offramp_export.backbones.sources import DEFAULT_BACKBONES, load_backbones, tuner_for
from offramp_export.backbones.specs import as_spec
from offramp_export.cache import Cache, open_cache
from offramp_export.lanes.exits import Exit, Lane
from offramp_export.lanes.features import Features
from offramp_export.lanes.naming import parse_exits
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.pixels import open_pixel_store
from offramp_export.options import Options, parse_size
from offramp_export.plan.candidates import spaced_exits
from offramp_export.plan.job import Job
from offramp_export.plan.keeping import kept_classifier
from offramp_export.plan.split import Split
from offramp_export.plan.task import Labelling, Task
from offramp_export.targets import check_same_networks, open_profile, target_device
from offramp_export.white import settle_white

log = logging.getLogger(__name__)

_MOST_UNPOOLED_BYTES = 2e9
_PREPROCESSING = ("preprocess", "mean", "std", "channel_order")

Location = str | os.PathLike[str]
Backbones = Any
"""A spec, a torch.nn.Module or a keras.Model; a list of those; or None for the default set."""


def specs_of(backbones: Backbones, options: Options) -> list[str]:
    if backbones is not None and not isinstance(backbones, list | tuple):
        return [as_spec(backbones)]
    if not backbones and (options.keep_head or options.fine_tune or options.method == "paper"):
        raise UsageError("--keep-head, --fine-tune and --method paper need a --backbone.")
    return list(map(as_spec, backbones or DEFAULT_BACKBONES))


def open_backbones(specs: Sequence[str], options: Options, cache: Cache) -> list[Backbone]:
    sizes = [parse_size(size) for size in options.for_each("input_size", specs)]
    return load_backbones(specs, sizes, cache)


@contextmanager
def load(
    specs: Sequence[str], data: Location | None, options: Options, out: Path | None = None
) -> Iterator[Job]:
    """The job's images are not yet grouped."""
    _check_combination(specs, data, options)
    preprocessing = [options.for_each(name, specs) for name in _PREPROCESSING]
    profile = None if options.profile is None else open_profile(Path(options.profile), options)
    target = target_device(options, profile)
    # --threads and --batch-size describe where the model will run; the export uses all it has.
    here = choose_device(target.kind)
    dataset = None if data is None else read_dataset(data, "fit", options.include, out=out)
    unlabelled = find_unlabelled(options.unlabelled, options.include)
    labelling = Labelling(dataset) if dataset and not options.keep_head else None

    with ExitStack() as stack:
        stack.enter_context(naming_the_disk(Path(tempfile.gettempdir()), "TMPDIR"))
        cache = stack.enter_context(open_cache())
        backbones = open_backbones(specs, options, cache)
        recipes = {
            backbone: make_recipe(backbone, preset, mean, std, order)
            for backbone, preset, mean, std, order in zip(backbones, *preprocessing, strict=True)
        }
        task = labelling or kept_classifier(dataset, backbones[-1], options.classes)
        if options.holdout and task.mimics_classifier:
            raise UsageError("--holdout needs images that are labelled with the model's classes.")
        classifier = task.classifier.backbone if task.classifier else None
        framing = framing_for(classifier, options.fit, options.crop_fraction, options.interpolation)
        if classifier:
            log.info("Pictures reach your classifier by: %s.", framing)
        if floors := parse_floors(options.min_recall, task.classes):
            request = options.request
            check_floors_apply(request.rule_name, request.rejects, task.mimics_classifier)
        named = named_exits(backbones, task, options)
        backbones = [x for x in backbones if not named or any(y.backbone is x for y in named)]
        _check_sizes(backbones, named, task)
        paths = [*(dataset.paths if dataset else ()), *unlabelled]
        white = options.white or settle_white(paths, here.threads)
        on_host = {"white": white, **framing._asdict()}
        recipes = {x: structs.replace(recipes[x], **on_host) for x in backbones}
        recipes = at_one_size(recipes, [exit.lane.size for exit in named])
        if profile:
            check_same_networks(profile, backbones)
        unbatchable = [backbone.name for backbone in backbones if not backbone.batchable]
        if unbatchable and target.batch_size > 1:
            log.warning("%s takes one image at a time, so the plan is for that.", unbatchable[0])
            target = replace(target, batch_size=1)

        pixels = stack.enter_context(open_pixel_store(cache, recipes[backbones[0]], here))
        stack.enter_context(threadpool_limits(here.threads))
        pictures = pixels.read(task.dataset, unlabelled)
        if not pictures:
            raise DataError("None of the images could be read.")
        log.info("%d images, %d classes.", len(pictures), len(task.classes))
        check_for_masks(pictures)
        _check_unpooled_size(named, len(pictures))
        networks = Networks(recipes, pictures, pixels, here, cache, named)
        split = Split.unrelated(pictures, task.labels(pictures, Features(networks)))
        yield Job(options.request, task, split, networks, named, target, profile, floors=floors)


def named_exits(backbones: Sequence[Backbone], task: Task, options: Options) -> list[Exit]:
    pooling = options.request.poolings[0]
    if options.exits is not None:
        return task.completed(parse_exits(backbones, options.exits, pooling))
    if pooling == "none":  # dozens of whole feature maps are too much to screen
        return task.completed(spaced_exits(backbones[-1], pooling))
    return []


def _check_combination(specs: Sequence[str], data: Location | None, options: Options) -> None:
    if data is None and not (options.keep_head and options.unlabelled):
        raise UsageError("Give labelled images with --data, or use --keep-head with --unlabelled.")
    is_searched = options.method != "paper" and "none" not in options.request.poolings
    if len(specs) > 1 and not is_searched and options.exits is None:
        raise UsageError("This method searches for no plan. Give one --backbone, or name --exits.")
    for spec in specs if options.fine_tune else ():
        tuner_for(spec)


def _check_sizes(backbones: Sequence[Backbone], named: Sequence[Exit], task: Task) -> None:
    """An image that was decoded larger would reach a kept classifier with other pixels."""
    if not task.classifier:
        return
    for lane in (*map(Lane.native, backbones), *(exit.lane for exit in named)):
        (height, width), size, backbone = task.classifier.lane.size, lane.size, lane.backbone
        if size[0] > height or size[1] > width:
            raise UsageError(
                f"{backbone.name} takes larger images than your classifier, whose answers would "
                f"then change. Give it an --input-size of at most {height}x{width}."
            )


def _check_unpooled_size(exits: Sequence[Exit], images: int) -> None:
    for exit in exits:
        if exit.pooling == "none" and (size := 4 * images * exit.width) > _MOST_UNPOOLED_BYTES:
            raise UsageError(
                f"This rule does not pool, so the features at {exit.name} would take "
                f"{size / 1e9:.0f} GB of memory. Use fewer images, or deeper or smaller --exits."
            )
