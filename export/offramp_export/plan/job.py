"""What an export works on."""

from collections.abc import Sequence
from dataclasses import dataclass

from offramp.devices.choosing import Device
from offramp.devices.profiles import Profile
from offramp_calibrate.heads import Trainer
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

    @property
    def backbones(self) -> list[Backbone]:
        return list(self.networks.recipes)

    @property
    def features(self) -> Features:
        return Features(self.networks)

    def trainer(self, split: Split) -> Trainer:
        """For the job's images, or a sample of them."""
        images = split.pictures, split.labels, split.groups
        return self.task.trainer(*images, self.features, self.request.seed)
