"""Pooled features of images at exits: one pass for each lane, and none that the cache has seen."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from offramp.errors import BackboneError
from offramp.progress import track
from offramp_calibrate.evidence import Floats
from offramp_calibrate.samples import Picture
from offramp_export.backbones.sources import short_name
from offramp_export.lanes.exits import Exit, Lane, by_lane
from offramp_export.lanes.networks import Networks
from offramp_export.lanes.passes import Views, fastest_equal_device, run_pass, upright
from offramp_export.lanes.slicing import Slice
from offramp_export.lanes.tables import FeatureTable

_SHARD_IMAGES = 256
_BATCH_PIXELS = 80_000


class NonFiniteFeatures(BackboneError):
    """An activation overflowed, which in FP16 only rules that precision out."""


class Features:
    def __init__(self, networks: Networks, views: Views = upright) -> None:
        self._networks, self._views = networks, views

    def of(self, exit: Exit, pictures: Sequence[Picture]) -> Floats:
        """Images × features."""
        self.extract([exit], pictures)
        return self._table(exit).read([picture.hash for picture in pictures])

    def extract(self, exits: Iterable[Exit], pictures: Sequence[Picture]) -> None:
        """Ask for exits together before reading them, and those of a lane share their pass."""
        for lane, members in by_lane(exits).items():
            self._extract_lane(lane, members, pictures)

    def _extract_lane(self, lane: Lane, exits: list[Exit], pictures: Sequence[Picture]) -> None:
        networks, wanted = self._networks, {picture.hash for picture in pictures}
        lacking = {exit: wanted - self._table(exit).known() for exit in exits}
        exits = [exit for exit in exits if lacking[exit]]
        if not exits:
            return
        graph = Slice(networks.of(lane), lane.size)
        model = graph.giving([graph.features(exit.cut, exit.pooling) for exit in exits])
        missing = set().union(*lacking.values())
        todo = [picture for picture in pictures if picture.hash in missing]
        device = networks.device
        if lane.precision == "fp32":  # a GPU only emulates INT8, and a CPU FP16
            device = fastest_equal_device(model, todo, networks.pixels, device)
        if device.kind == "cpu":  # a batch whose activations leave the cache runs slower
            fitting = max(1, _BATCH_PIXELS // math.prod(lane.size))
            device = replace(device, batch_size=min(device.batch_size, fitting))
        results = run_pass(model, todo, networks.pixels, device, self._views)
        title = (
            f"Features of {short_name(lane.backbone.name)} at {min(lane.size)} px, {lane.precision}"
        )
        for shard in batched(
            zip(todo, track(results, title, len(todo)), strict=True), _SHARD_IMAGES
        ):
            hashes = [picture.hash for picture, _ in shard]
            for column, exit in enumerate(exits):
                features = np.stack([result[column] for _, result in shard])
                if not np.isfinite(features).all():
                    raise NonFiniteFeatures(
                        f"The backbone overflows at {exit}. Check --preprocess and --precision."
                    )
                self._table(exit).add(hashes, features)

    def _table(self, exit: Exit) -> FeatureTable:
        networks = self._networks
        computation = networks.of(exit.lane).digest, exit.backbone.digest_at(exit.cut)
        form = exit.lane.size, exit.pooling, self._views.__name__, networks.device.kind
        return FeatureTable(networks.cache.entry(*computation, *form))
