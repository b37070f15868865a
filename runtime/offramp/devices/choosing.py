"""Where a network runs."""

import logging
from dataclasses import dataclass
from pathlib import Path

from offramp.devices.cuda.availability import find_obstacle, require_cuda
from offramp.devices.threads import usable_cpus
from offramp.errors import UsageError
from offramp.format.folder import read_stages

log = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "cuda")
DEFAULT_BATCH_SIZE = {"cpu": 8, "cuda": 64}


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu" or "cuda"
    threads: int
    batch_size: int  # the most images in one run of a stage
    exact: bool = False  # whether a GPU must multiply in full FP32, as a CPU does
    compiles: bool = False  # whether a GPU has enough work ahead to repay compiling kernels


def choose_device(
    name: str = "auto",
    threads: int | None = None,
    batch_size: int | None = None,
    model: Path | None = None,
) -> Device:
    """`model` is the folder that is to be run, if there is one yet."""
    if name not in DEVICES:
        raise UsageError(f"The device is one of {', '.join(DEVICES)}, not {name!r}.")
    for what, count in (("threads", threads), ("batch_size", batch_size)):
        if count is not None and count < 1:
            raise UsageError(f"{what} must be at least 1, not {count}.")
    if name == "cuda":
        require_cuda()
    kind = _best_kind(model) if name == "auto" else name
    return Device(kind, threads or usable_cpus(), batch_size or DEFAULT_BATCH_SIZE[kind])


def _best_kind(model: Path | None) -> str:
    # First, since starting CUDA takes seconds, and memory on the card.
    if model and any(stage.precision == "int8" for stage in read_stages(model)[0]):
        log.info("Using the CPU, as the model has INT8 stages.")
    elif (obstacle := find_obstacle()) is None:
        log.info("Using CUDA.")
        return "cuda"
    elif obstacle.is_fault:
        log.warning("Using the CPU, as %s. %s", obstacle.cause, obstacle.remedy)
    else:
        log.info("Using the CPU.")
    return "cpu"
