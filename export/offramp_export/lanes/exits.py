"""Lanes, and the exits in them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from offramp_export.backbones.backbone import Backbone, Geometry
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.image_input import Size
from offramp_export.lanes.pooling import POOLINGS

MOST_ENLARGED = 2  # times the native side


@dataclass(frozen=True)
class Lane:
    """One backbone at one size in one precision. Its stages continue each other."""

    backbone: Backbone
    size: Size
    precision: str = "fp32"

    @classmethod
    def native(cls, backbone: Backbone, precision: str = "fp32") -> Lane:
        return cls(backbone, backbone.size, precision)

    @property
    def is_shrunk(self) -> bool:
        return min(self.size) < min(self.backbone.size)

    @property
    def multiplications(self) -> float:
        """Roughly. It orders lanes by cost until they have been timed."""
        share = math.prod(self.size) / math.prod(self.backbone.size)
        return share * self.backbone.cuts[-1].multiplications

    @property
    def cuts(self) -> list[Cut]:
        """Those before the first block that only runs at another size."""
        return [cut for cut in self.backbone.cuts if self.backbone.reaches(cut, self.size)]

    @property
    def geometry(self) -> Geometry:
        geometry = self.backbone.geometry(self.size)
        assert geometry, "sizes are checked when exits are chosen"
        return geometry

    def dimensions(self, cut: Cut) -> list[int]:
        """Of one image's tensor at a cut, channels last. A classifier's is the same at any size."""
        shape = self.geometry.shapes.get(cut.tensor, cut.shape)
        return [shape[axis - 1] for axis in cut.to_channels_last[1:]]


@dataclass(frozen=True)
class Exit:
    lane: Lane
    cut: Cut
    pooling: str  # a key of POOLINGS

    @property
    def backbone(self) -> Backbone:
        return self.lane.backbone

    @property
    def name(self) -> str:
        return f"{self.backbone.prefix}{self.cut.name}@{min(self.lane.size)}"

    @property
    def width(self) -> int:
        """The number of its features."""
        return POOLINGS[self.pooling].width(self.lane.dimensions(self.cut))

    @property
    def is_classifier(self) -> bool:
        """Whether its output is class scores already, so that it needs no head."""
        return self.cut.is_flat

    def in_precision(self, precision: str) -> Exit:
        return replace(self, lane=replace(self.lane, precision=precision))

    def __str__(self) -> str:
        return f"{self.name} ({self.lane.precision})"


def whole(lane: Lane, pooling: str) -> Exit:
    """The exit at the end of a lane."""
    return Exit(lane, lane.backbone.cuts[-1], pooling)


def by_lane(exits: Iterable[Exit]) -> dict[Lane, list[Exit]]:
    """The distinct exits: cheap lanes first, each from shallow to deep."""
    lanes: dict[Lane, list[Exit]] = {}
    for exit in sorted(
        dict.fromkeys(exits), key=lambda x: (x.lane.multiplications, x.cut.position)
    ):
        lanes.setdefault(exit.lane, []).append(exit)
    return lanes


def from_image(exits: Sequence[Exit]) -> list[bool]:
    """For each stage of a plan, whether it starts again from the image."""
    return [index == 0 or exits[index - 1].lane != exit.lane for index, exit in enumerate(exits)]
