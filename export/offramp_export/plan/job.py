"""What an export works on."""

from collections.abc import Sequence
from dataclasses import dataclass

from offramp.devices.choosing import Device
from offramp.devices.profiles import Profile
from offramp.format.metadata import Floor
from offramp_calibrate.floors import Guard, guards_for
from offramp_calibrate.heads import Trainer
from offramp_calibrate.samples import Picture
from offramp_export.backbones.backbone import Backbone
from offramp_export.lanes.exits import Exit
from offramp_export.lanes.features import Features
from offramp_export.lanes.networks import Networks
from offramp_export.plan.request import Request
from offramp_export.plan.split import Split
from offramp_export.plan.task import Task


@dataclass(frozen=True)
class Job:
    request: Request
    task: Task
    split: Split
    networks: Networks
    named: Sequence[Exit]  # the user's exits, in FP32
    device: Device  # that the plan is for
    profile: Profile | None = None  # of another machine, whose costs then decide the plan
    larger_side: int = 0  # up to which lanes above the native size are tried
    floors: Sequence[Floor] = ()
    held_out: Sequence[Picture] = ()  # the images of --holdout, of which nothing else knows

    @property
    def backbones(self) -> list[Backbone]:
        return list(self.networks.recipes)

    @property
    def features(self) -> Features:
        return Features(self.networks)

    @property
    def guards(self) -> list[Guard]:
        """It raises DataError if the images are too few for the floors."""
        split, rows = self.split, self.split.counted
        return guards_for(self.floors, self.task.classes, split.labels[rows], split.groups[rows])

    def trainer(self, split: Split) -> Trainer:
        """For the job's images, or a sample of them."""
        images = split.pictures, split.labels, split.groups
        return self.task.trainer(*images, self.features, self.request.seed)
