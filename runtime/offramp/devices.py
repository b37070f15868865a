"""Where a network runs."""

from dataclasses import dataclass

from offramp.errors import DeviceError, UsageError
from offramp.threads import usable_cpus

DEVICES = ("auto", "cpu", "cuda")
DEFAULT_BATCH_SIZE = {"cpu": 8, "cuda": 64}


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    threads: int
    batch_size: int  # the most images in one run of a stage


def choose_device(
    name: str = "auto", threads: int | None = None, batch_size: int | None = None
) -> Device:
    if name not in DEVICES:
        raise UsageError(f"The device is one of {', '.join(DEVICES)}, not {name!r}.")
    for what, count in (("threads", threads), ("batch_size", batch_size)):
        if count is not None and count < 1:
            raise UsageError(f"{what} must be at least 1, not {count}.")
    if name == "cuda":
        raise DeviceError("This Offramp runs on the CPU only. Use --device cpu.")
    return Device("cpu", threads or usable_cpus(), batch_size or DEFAULT_BATCH_SIZE["cpu"])
