"""A kit: a backbone's candidate stages, which a machine with only the runtime can time."""

import logging
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from offramp.devices.choosing import choose_device
from offramp.devices.profiles import FAST_PRECISION, KIT_INDEX, kit_files, write_profile
from offramp.errors import UsageError
from offramp.format.metadata import known_image
from offramp_calibrate.publishing import publishing
from offramp_calibrate.samples import read_pictures
from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.preprocessing import make_recipe
from offramp_export.lanes.cache import Cache
from offramp_export.lanes.exits import lanes_of
from offramp_export.lanes.features import Extractor
from offramp_export.options import METHODS
from offramp_export.plan.candidates import in_precisions, other_lanes, reference_lane
from offramp_export.plan.costs import blank_profile, lane_graphs
from offramp_export.write.stages import share_weights

log = logging.getLogger(__name__)

_HEAD_ROWS = 100
_SMALLEST_SIDE = 32


def write_kit(backbone: Backbone, out: Path) -> None:
    """Time does not depend on the numbers, so it needs no images and no preprocessing."""
    _check_free(out)
    recipe = make_recipe(backbone, "none" if backbone.image.dtype == np.uint8 else "inception")
    here = choose_device("cpu")
    exits = [*reference_lane(backbone, [], None), *other_lanes(backbone, [], _SMALLEST_SIDE)]
    exits = in_precisions(exits, ["fp32", *FAST_PRECISION.values()])
    with tempfile.TemporaryDirectory() as scratch, publishing(out, _check_free) as draft:
        Image.fromarray(known_image(backbone.size)).save(Path(scratch, "ranges.png"))
        pictures = read_pictures(None, scratch, recipe, here)
        pooling, cache = METHODS["auto"].pooling, Cache(Path(scratch))
        extractor = Extractor(backbone, recipe, pooling, here, cache, pictures)
        blank = blank_profile(extractor, exits, _HEAD_ROWS)
        paths = [path for lane in blank.lanes for path in kit_files(draft, lane)]
        graphs = (
            g for lane in lanes_of(exits) for g in lane_graphs(extractor, lane, blank.head_rows)
        )
        for path, graph in zip(paths, share_weights(graphs, draft), strict=True):
            path.write_bytes(graph)
        write_profile(draft / KIT_INDEX, blank)
    log.info("Copy %s to the other machine, and run `offramp profile` on it there.", out)


def _check_free(out: Path) -> None:
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UsageError(f"{out} exists, so it is left alone. Choose another --out.")
