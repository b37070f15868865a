"""Pooled features of images at exits: one pass for each lane, and none that the cache has seen."""

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from PIL import Image

from offramp.devices.choosing import Device
from offramp.devices.executors import IMAGE
from offramp.devices.sessions import open_session
from offramp.errors import BackboneError
from offramp.files import writing
from offramp.format.metadata import Recipe
from offramp.images.decoding import batched
from offramp.progress import track
from offramp_calibrate.samples import Picture, pixels_of
from offramp_export.backbones.backbone import Backbone, Size
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.building import untyped
from offramp_export.lanes.cache import Cache, FeatureTable, digest_of
from offramp_export.lanes.exits import Exit, lanes_of
from offramp_export.lanes.slicing import Slice
from offramp_export.precision.converting import Network, to_fp16, to_int8

log = logging.getLogger(__name__)

_VERSION = 1  # raise it when decoding, preprocessing, quantisation or pooling changes any number
_RANGE_IMAGES = 32
_SHARD_IMAGES = 256


def range_sample(pictures: Sequence[Picture]) -> list[Picture]:
    """The images that INT8 is fitted to: a random few, whatever order the data comes in."""
    return sorted(pictures, key=lambda picture: picture.hash)[:_RANGE_IMAGES]


class Extractor:
    def __init__(
        self,
        backbone: Backbone,
        recipe: Recipe,
        pooling: str,
        device: Device,
        cache: Cache,
        pictures: Sequence[Picture],
        inner_cuts: Iterable[Cut] = (),
    ) -> None:
        """INT8 takes its ranges from `pictures`, and must not fuse `inner_cuts` away."""
        self.backbone, self.recipe, self.pooling = backbone, recipe, pooling
        self.device = device if backbone.batchable else replace(device, batch_size=1)
        self._cache, self._pictures, self._inner_cuts = cache, pictures, list(inner_cuts)
        self._turns = False
        digest = digest_of(_VERSION, backbone.digest, recipe)
        self._networks = {"fp32": Network(backbone, recipe, "fp32", backbone.model, digest)}

    def with_pooling(self, pooling: str) -> "Extractor":
        other = copy.copy(self)  # it shares the networks
        other.pooling = pooling
        return other

    def turning(self) -> "Extractor":
        """Its features are a picture's mean over four quarter turns, so turning changes none."""
        other = self.with_pooling("average")
        other._turns = True
        return other

    def network(self, precision: str) -> Network:
        if precision not in self._networks:
            fp32 = self._networks["fp32"]
            model, variant = self._int8() if precision == "int8" else (to_fp16(self.backbone), "")
            digest = digest_of(fp32.digest, precision, variant)
            self._networks[precision] = Network(
                self.backbone, self.recipe, precision, model, digest
            )
        return self._networks[precision]

    def extract(self, exits: Iterable[Exit], pictures: Sequence[Picture]) -> None:
        for lane in lanes_of(exits):
            self._extract_lane(lane, pictures)

    def read(self, exit: Exit, pictures: Sequence[Picture]) -> NDArray[np.float32]:
        """Images × features, of an exit that has been extracted."""
        return self._table(exit).read([picture.hash for picture in pictures])

    def inputs(self, pictures: Sequence[Picture], size: Size) -> Iterator[NDArray[np.generic]]:
        """What the backbone's first layer sees of each picture."""
        graph = Slice(self._networks["fp32"], size, None, self.backbone.cuts[0])
        model = graph.model([graph.input], [untyped(self.backbone.image.name)])
        return (tensor for (tensor,) in self._run(model, pictures))

    def _extract_lane(self, exits: list[Exit], pictures: Sequence[Picture]) -> None:
        wanted = {picture.hash for picture in pictures}
        lacking = {exit: wanted - self._table(exit).known() for exit in exits}
        exits = [exit for exit in exits if lacking[exit]]
        if not exits:
            return
        size, precision = exits[0].lane
        graph = Slice(self.network(precision), size, None, exits[-1].cut)
        outputs = [untyped(graph.features(exit.cut, self.pooling)) for exit in exits]
        missing = set().union(*lacking.values())
        todo = [picture for picture in pictures if picture.hash in missing]
        results = self._run(graph.model([graph.input], outputs), todo)
        results = track(results, f"Features at {min(size)} px, {precision}", len(todo))
        for shard in batched(zip(todo, results, strict=True), _SHARD_IMAGES):
            hashes = [picture.hash for picture, _ in shard]
            for column, exit in enumerate(exits):
                features = np.stack([result[column] for _, result in shard])
                if not np.isfinite(features).all():
                    raise NonFiniteFeatures(
                        f"The backbone overflows at {exit}. Check --preprocess and --precision."
                    )
                self._table(exit).add(hashes, features)

    def _run(
        self, graph: onnx.ModelProto, pictures: Sequence[Picture]
    ) -> Iterator[tuple[NDArray[np.float32], ...]]:
        """Each picture's outputs. A CPU does the most with each thread on a batch of its own."""
        workers = self.device.threads if self.device.kind == "cpu" else 1
        session = open_session(graph.SerializeToString(), replace(self.device, threads=1))
        batches = batched(pixels_of(pictures, self.recipe, self.device), self.device.batch_size)

        def outputs_of(batch: Sequence[NDArray[np.uint8]]) -> list[NDArray[np.float32]]:
            views = zip(*map(_quarter_turns, batch), strict=True) if self._turns else [batch]
            results = [session.run(None, {IMAGE: np.stack(view)}) for view in views]
            return [np.mean(each, axis=0) for each in zip(*results, strict=True)]

        with ThreadPoolExecutor(workers) as pool:
            for group in batched(batches, 4 * workers):
                for outputs in pool.map(outputs_of, group):
                    yield from zip(*outputs, strict=True)

    def _table(self, exit: Exit) -> FeatureTable:
        network = self.network(exit.precision).digest
        key: tuple[object, ...] = (
            network,
            exit.cut.position,
            exit.size,
            self.pooling,
            self.device.kind,
        )
        if exit.cut.gives != "features":
            key += (self.backbone.classifier_digest,)
        if self._turns:
            key += ("turned",)
        return FeatureTable(self._cache.entry(*key))

    def _int8(self) -> tuple[onnx.ModelProto, str]:
        """The quantised graph, and a digest of the images that set its ranges.

        Earlier ranges are kept while all their images are still in the data set. So adding images
        repeats no pass, and an image that was taken out, say for testing, leaves no trace.
        """
        inner = [cut.position for cut in self._inner_cuts]
        folder = self._cache.entry(self._networks["fp32"].digest, "ranges", inner)
        by_hash = {picture.hash: picture for picture in self._pictures}
        fresh = [picture.hash for picture in range_sample(self._pictures)]
        earlier = (path.read_bytes().split() for path in sorted(folder.glob("*.txt")))
        usable = (
            used for used in earlier if len(used) == len(fresh) and by_hash.keys() >= set(used)
        )
        hashes = next(usable, fresh)
        variant = digest_of(hashes, inner, onnxruntime.__version__)
        with writing(folder / f"{variant}.txt") as scratch:
            scratch.write_bytes(b"\n".join(hashes))
        # The same numbers under other tensor names need a graph of their own.
        names = sorted(name for node in self.backbone.model.graph.node for name in node.output)
        path = folder / f"{digest_of(variant, names)}.onnx"
        if not path.exists():
            log.info("Quantising the backbone.")
            inputs = [
                x[np.newaxis] for x in self.inputs([by_hash[h] for h in hashes], self.backbone.size)
            ]
            with writing(path) as scratch:
                onnx.save(to_int8(self.backbone, inputs, self._inner_cuts), scratch, "protobuf")
        return onnx.load(path), variant


def _quarter_turns(pixels: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    """Each is stretched back to the picture's own shape."""
    image = Image.fromarray(pixels)
    turned = (image.rotate(angle, expand=True) for angle in (0, 90, 180, 270))
    return [np.asarray(each.resize(image.size)) for each in turned]


class NonFiniteFeatures(BackboneError):
    """An activation overflowed, which in FP16 only rules that precision out."""
