"""A kit: backbones' candidate stages, which a machine with only the runtime can time."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.devices.choosing import choose_device
from offramp.devices.profiles import FAST_PRECISION, KIT_INDEX, kit_files, write_profile
from offramp.errors import UsageError
from offramp.format.metadata import known_image
from offramp_calibrate.publishing import publishing
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.preprocessing import at_one_size, make_recipe
from offramp_export.cache import Cache
from offramp_export.lanes.exits import Lane, by_lane
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.pixels import open_pixel_store
from offramp_export.plan.candidates import candidate_exits, smaller_lanes
from offramp_export.plan.costs import blank_profile, lane_graphs
from offramp_export.write.stages import share_weights

log = logging.getLogger(__name__)

_HEAD_ROWS = 100
_SMALLEST_SIDE = 32


def write_kit(backbones: Sequence[Backbone], out: Path) -> None:
    """Time does not depend on the numbers, so it needs no images and no preprocessing."""
    _check_free(out)
    presets = ("none" if each.image.dtype == np.uint8 else "inception" for each in backbones)
    recipes = at_one_size({x: make_recipe(x, y) for x, y in zip(backbones, presets, strict=True)})
    here = choose_device("cpu")
    exits = [
        exit.in_precision(precision)
        for backbone in backbones
        for lane in (Lane.native(backbone), *smaller_lanes(backbone, _SMALLEST_SIDE))
        for exit in candidate_exits(lane, "grid")
        for precision in ("fp32", *FAST_PRECISION.values())
    ]
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_pixel_store(Cache(Path(scratch)), recipes[backbones[0]], here) as pixels,
        publishing(out, _check_free) as draft,
    ):
        Image.fromarray(known_image(pixels.size)).save(example := Path(scratch, "ranges.png"))
        pictures = pixels.read(None, [example])
        networks = Networks(recipes, pictures, pixels, here, Cache(Path(scratch)))
        blank = blank_profile(networks, exits, _HEAD_ROWS)
        paths = [path for lane in blank.lanes for path in kit_files(draft, lane)]
        lanes = by_lane(exits).values()
        graphs = (x for lane in lanes for x in lane_graphs(networks, lane, blank.head_rows))
        for path, graph in zip(paths, share_weights(graphs, draft), strict=True):
            path.write_bytes(graph)
        write_profile(draft / KIT_INDEX, blank)
    log.info("Copy %s to the other machine, and run `offramp profile` on it there.", out)


def _check_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} exists, so it is left alone. Choose another --out.")
