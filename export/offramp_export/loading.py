"""Read and check an export's inputs, the quick ones first."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from offramp.data.datasets import read_dataset
from offramp.devices.choosing import choose_device
from offramp.errors import DataError, UsageError
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.backbones.sources import load_backbone, tuner_for
from offramp_export.lanes.cache import open_cache
from offramp_export.lanes.exits import Exit, Lane
from offramp_export.lanes.features import Features
from offramp_export.lanes.naming import parse_exits
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.pixels import open_pixel_store
from offramp_export.options import Options, parse_size
from offramp_export.plan.candidates import candidate_exits, spaced_exits
from offramp_export.plan.job import Job
from offramp_export.plan.split import Split
from offramp_export.plan.task import Imitation, Labelling, Task
from offramp_export.targets import check_same_network, open_profile, target_device

log = logging.getLogger(__name__)

_MOST_UNPOOLED_BYTES = 2e9
Location = str | os.PathLike[str]


@contextmanager
def load(spec: str, data: Location | None, options: Options) -> Iterator[Job]:
    """The job's images are not yet grouped."""
    request = options.request
    if data is None and not (options.keep_head and options.unlabelled):
        raise UsageError("Give labelled images with --data, or use --keep-head with --unlabelled.")
    if options.fine_tune:
        tuner_for(spec)
    profile = None if options.profile is None else open_profile(Path(options.profile), options)
    target = target_device(options, profile)
    # --threads and --batch-size describe where the model will run; the export uses all it has.
    here = choose_device(target.kind)
    dataset = None if data is None else read_dataset(data, "fit")
    labelling = Labelling(dataset) if dataset and not options.keep_head else None

    backbone = load_backbone(spec, parse_size(options.input_size))
    if profile:
        check_same_network(profile, backbone)
    target = target if backbone.batchable else replace(target, batch_size=1)
    recipe = make_recipe(
        backbone, options.preprocess, options.mean, options.std, options.channel_order, options.fit
    )
    task = labelling or Imitation(dataset, backbone, options.classes)
    named = named_exits(backbone, task, options)

    with (
        open_cache() as cache,
        open_pixel_store(cache.root, recipe, here) as pixels,
        threadpool_limits(here.threads),
    ):
        pictures = pixels.read(task.dataset, options.unlabelled)
        if not pictures:
            raise DataError("None of the images could be read.")
        log.info("%d images, %d classes.", len(pictures), len(task.classes))
        _check_unpooled_size(named, len(pictures))
        networks = Networks({backbone: recipe}, pictures, pixels, here, cache, named)
        alongside = named or candidate_exits(Lane.native(backbone), request.pooling)
        split = Split.unrelated(pictures, task.labels(pictures, Features(networks), alongside))
        yield Job(request, task, split, networks, named, target, profile)


def named_exits(backbone: Backbone, task: Task, options: Options) -> list[Exit]:
    pooling = options.request.pooling
    if options.exits is not None:
        return task.completed(parse_exits(backbone, options.exits, pooling))
    if pooling == "none":  # dozens of whole feature maps are too much to screen
        return task.completed(spaced_exits(backbone, pooling))
    return []


def _check_unpooled_size(exits: Sequence[Exit], images: int) -> None:
    for exit in exits:
        if exit.pooling == "none" and (size := 4 * images * exit.width) > _MOST_UNPOOLED_BYTES:
            raise UsageError(
                f"This rule does not pool, so the features at {exit.name} would take "
                f"{size / 1e9:.0f} GB of memory. Use fewer images, or deeper or smaller --exits."
            )
