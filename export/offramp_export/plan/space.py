"""Which exits are candidates, and which may end a plan: searched for, or named by the user."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from offramp_export.backbones.backbone import Backbone
from offramp_export.backbones.cuts import Cut
from offramp_export.graph.image_input import Size
from offramp_export.lanes.exits import Exit, Lane, by_lane
from offramp_export.plan.candidates import candidate_exits, larger_lanes, smaller_lanes
from offramp_export.plan.job import Job

_REJECTING_DEPTH = 0.8  # a shallower exit can be blind to images of no class


class Space(ABC):
    """Its exits are in FP32. The search decides which also get a faster precision."""

    is_searched: bool

    def __init__(self, job: Job) -> None:
        self._job = job

    @abstractmethod
    def main_lane(self, backbone: Backbone, pooling: str) -> list[Exit]:
        """The exits in the backbone's largest lanes, which are where a reference may lie."""

    @abstractmethod
    def other_lanes(self, backbone: Backbone, pooling: str) -> list[Exit]: ...

    @abstractmethod
    def references(self, exits: Sequence[Exit]) -> list[Exit]:
        """Those that could be the reference, whatever their precision."""

    @abstractmethod
    def plans(self, exits: Collection[Exit]) -> list[list[Exit]]:
        """All the plans that there are of these exits, or none if any choice of them will do."""

    def endings(self, exits: Sequence[Exit]) -> list[Exit]:
        return self._job.task.endings(exits)

    def convertible(self, exits: Sequence[Exit]) -> list[Exit]:
        """Those that may run in another precision."""
        return list(exits)


class Searched(Space):
    is_searched = True

    def main_lane(self, backbone: Backbone, pooling: str) -> list[Exit]:
        kept = self._job.task.classifier
        own = [kept] if kept and kept.backbone is backbone else []
        lanes = Lane.native(backbone), *larger_lanes(backbone, self._job.larger_side)
        return [*(exit for lane in lanes for exit in candidate_exits(lane, pooling)), *own]

    def other_lanes(self, backbone: Backbone, pooling: str) -> list[Exit]:
        lanes = smaller_lanes(backbone, self._job.request.min_size)
        return [exit for lane in lanes for exit in candidate_exits(lane, pooling)]

    def references(self, exits: Sequence[Exit]) -> list[Exit]:
        return self.endings([exit for exit in exits if not exit.lane.is_shrunk])

    def endings(self, exits: Sequence[Exit]) -> list[Exit]:
        if self._job.request.reject_share:
            exits = [x for x in exits if not x.lane.is_shrunk and x.cut.work >= _REJECTING_DEPTH]
        return super().endings(exits)

    def plans(self, exits: Collection[Exit]) -> list[list[Exit]]:
        return []


class Named(Space):
    """The user's exits all stay, and the last is the reference. Only their forms are chosen."""

    is_searched = False

    def main_lane(self, backbone: Backbone, pooling: str) -> list[Exit]:
        own = self._of(backbone, pooling)
        return [exit for exit in own if exit.lane == own[-1].lane]

    def other_lanes(self, backbone: Backbone, pooling: str) -> list[Exit]:
        own = self._of(backbone, pooling)
        return [exit for exit in own if exit.lane != own[-1].lane]

    def references(self, exits: Sequence[Exit]) -> list[Exit]:
        return [exit for exit in exits if _place(exit) == _place(self._job.named[-1])]

    def convertible(self, exits: Sequence[Exit]) -> list[Exit]:
        return [exit for exit in exits if not exit.is_classifier]

    def plans(self, exits: Collection[Exit]) -> list[list[Exit]]:
        """A named lane has one precision, apart from an exit that must stay as it is."""
        job, found = self._job, {(_place(x), x.lane.precision): x for x in exits}
        lanes, asked = list(by_lane(self.convertible(job.named))), job.request.precision
        precisions = sorted({exit.lane.precision for exit in exits}) if asked == "auto" else [asked]

        def precision(exit: Exit, chosen: Sequence[str]) -> str:
            return "fp32" if exit.is_classifier else chosen[lanes.index(exit.lane)]

        plans = (
            [(_place(exit), precision(exit, chosen)) for exit in job.named]
            for chosen in product(precisions, repeat=len(lanes))
        )
        return [[found[key] for key in plan] for plan in plans if found.keys() >= set(plan)]

    def _of(self, backbone: Backbone, pooling: str) -> list[Exit]:
        own = [exit for exit in self._job.named if exit.backbone is backbone]
        return [x if x.is_classifier else replace(x, pooling=pooling) for x in own]


def _place(exit: Exit) -> tuple[Backbone, Size, Cut]:
    return exit.backbone, exit.lane.size, exit.cut


def space_of(job: Job) -> Space:
    return Named(job) if job.named else Searched(job)
