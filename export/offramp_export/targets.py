"""The device that a plan is for: this machine's, or one that was profiled elsewhere."""

from collections.abc import Sequence
from pathlib import Path

from offramp.devices.choosing import Device, choose_device
from offramp.devices.profiles import Profile, read_profile
from offramp.errors import UsageError
from offramp_export.backbones.backbone import Backbone
from offramp_export.options import Options
from offramp_export.plan.costs import architecture_of


def open_profile(path: Path, options: Options) -> Profile:
    profile = None if path.is_dir() else read_profile(path)
    if profile is None or profile.machine is None:
        raise UsageError(f"{path} holds no times. Give the file that `offramp profile` wrote.")
    if options.threads or options.batch_size or options.device not in ("auto", profile.device):
        raise UsageError(
            f"The profile settles how the model is run ({profile.summary}). "
            "Give --device, --threads and --batch-size to `offramp profile` instead."
        )
    if options.request.precision not in {"auto", *(lane.precision for lane in profile.lanes)}:
        raise UsageError(f"The profile has no times for --precision {options.request.precision}.")
    return profile


def check_same_networks(profile: Profile, backbones: Sequence[Backbone]) -> None:
    timed = {lane.architecture for lane in profile.lanes}
    for backbone in backbones:
        if architecture_of(backbone) not in timed:
            names = ", ".join(dict.fromkeys(lane.backbone for lane in profile.lanes))
            raise UsageError(
                f"The profile is of another network or input size than {backbone.name}: it has "
                f"{names}. Make a kit of all this export's backbones."
            )


def target_device(options: Options, profile: Profile | None) -> Device:
    if profile:
        return choose_device(profile.device, None, profile.batch_size)
    wants_cpu = options.device == "auto" and options.request.precision == "int8"
    name = "cpu" if wants_cpu else options.device
    return choose_device(name, options.threads, options.batch_size or 1)
