"""Each backbone in each precision, converted when it is first wanted."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from offramp.devices.choosing import Device
from offramp.format.metadata import Recipe
from offramp_calibrate.samples import Picture
from offramp_export.backbones.backbone import Backbone
from offramp_export.cache import Cache, digest_of
from offramp_export.lanes.exits import Exit, Lane
from offramp_export.lanes.passes import run_pass
from offramp_export.lanes.pixels import PixelStore
from offramp_export.lanes.slicing import Slice
from offramp_export.precision.converting import to_fp16, to_int8
from offramp_export.precision.network import Network

log = logging.getLogger(__name__)

_VERSION = 2  # raise it when decoding, preprocessing, quantisation or pooling changes any number
_RANGE_IMAGES = 32


def range_sample(pictures: Sequence[Picture]) -> list[Picture]:
    """The images that INT8 is fitted to: a random few, whatever order the data comes in."""
    return sorted(pictures, key=lambda picture: picture.hash)[:_RANGE_IMAGES]


class Networks:
    def __init__(
        self, recipes: Mapping[Backbone, Recipe], pictures: Sequence[Picture], pixels: PixelStore,
        device: Device, cache: Cache, named: Iterable[Exit] = (),
    ) -> None:  # fmt: skip
        """INT8 takes its ranges from `pictures`, and must not fuse the `named` exits away."""
        self.recipes, self.pixels, self.device, self.cache = recipes, pixels, device, cache
        self._pictures, self._named = pictures, list(named)
        self._converted: dict[tuple[Backbone, str], Network] = {}

    def of(self, lane: Lane) -> Network:
        key = backbone, precision = lane.backbone, lane.precision
        if key not in self._converted:
            model, variant = backbone.model, ""
            if precision == "int8":
                model, variant = self._int8(backbone)
            elif precision == "fp16":
                model = to_fp16(backbone)
            recipe = self.recipes[backbone]
            # The host's part of the recipe shows in each image's hash.
            in_graph = recipe.size, recipe.mean, recipe.std, recipe.colours
            digest = digest_of(_VERSION, backbone.digest, in_graph, precision, variant)
            self._converted[key] = Network(backbone, recipe, precision, model, digest)
        return self._converted[key]

    def inputs(self, lane: Lane, pictures: Sequence[Picture]) -> Iterator[NDArray[Any]]:
        """What the backbone's first layer sees of each picture."""
        graph = Slice(self.of(lane), lane.size)
        model = graph.giving([graph[lane.backbone.image.name]])
        tensors = run_pass(model, pictures, self.pixels, self.device)
        return (tensor.astype(lane.backbone.image.dtype) for (tensor,) in tensors)

    def _int8(self, backbone: Backbone) -> tuple[ir.Model, str]:
        """The quantised graph, and a digest of the images that set its ranges.

        Earlier ranges are kept while all their images are still in the data set. So adding images
        repeats no pass, and an image that was taken out, say for testing, leaves no trace.
        """
        kept = [x.cut for x in self._named if x.backbone is backbone and not x.cut.ends_block]
        inner, lane = [cut.position for cut in kept], Lane.native(backbone)
        entry = self.cache.entry(self.of(lane).digest, "ranges", inner)
        by_hash = {picture.hash: picture for picture in self._pictures}
        fresh = [picture.hash for picture in range_sample(self._pictures)]
        earlier = (path.read_bytes().split() for path in entry.files("*.txt"))
        usable = (
            used for used in earlier if len(used) == len(fresh) and by_hash.keys() >= set(used)
        )
        hashes = next(usable, fresh)
        variant = digest_of(hashes, inner, onnxruntime.__version__)
        entry.file(f"{variant}.txt", lambda path: path.write_bytes(b"\n".join(hashes)))

        def quantise(path: Path) -> None:
            log.info("Quantising %s.", backbone.name)
            inputs = [x[np.newaxis] for x in self.inputs(lane, [by_hash[x] for x in hashes])]
            ir.save(to_int8(backbone, inputs, kept), path, "protobuf")

        # The same numbers under other tensor names need a graph of their own.
        names = sorted(str(value.name) for node in backbone.model.graph for value in node.outputs)
        return ir.load(entry.file(f"{digest_of(variant, names)}.onnx", quantise)), variant
