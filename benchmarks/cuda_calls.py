"""Count what a model asks of CUDA: memory, captures, and the waits of each batch.

    python -m benchmarks.cuda_calls MODEL

It needs no GPU, but onnxruntime-gpu on stand-ins for NVIDIA's libraries, which are not part of this
repository. They must come with a module `counters`, whose `counters()` gives the calls so far.
Stand-ins compute nothing, so images leave as --leaving says. The status is 1 if a stage is not
captured, or if any call is one that CUDA forbids during a capture.
"""

import importlib
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from offramp.devices.choosing import Device
from offramp.devices.executors import open_executor
from offramp.format.folder import read_folder
from offramp.terminal import print_table
from offramp_export.plan.rehearsing import Rehearsal

Counters = Callable[[], dict[str, int]]
HEADER = ["model", "stages", "not captured", "illegal calls", "GB loaded", "waits a batch"]


def count(folder: Path, device: Device, leaving: float, counters: Counters) -> list[str]:
    (stages, graphs), before = read_folder(folder), counters()
    executor = open_executor(graphs, device)
    loaded = counters()
    reaching = (1 - leaving) ** np.arange(len(stages))
    shares = (reaching - [*reaching[1:], 0]).tolist()
    rehearsal = Rehearsal(executor, range(len(stages)), [x.from_image for x in stages], shares)
    stream, images = rehearsal.stream(stages[0].preprocessing.size, device)
    list(stream())
    after = counters()
    return [
        folder.name,
        str(len(stages)),
        "; ".join(executor.slow_stages.values()) or "0",
        str(after["illegal_during_capture"] - before["illegal_during_capture"]),
        f"{(loaded['device_bytes'] - before['device_bytes']) / 1e9:.2f}",
        f"{(after['stream_syncs'] - loaded['stream_syncs']) * device.batch_size / images:.1f}",
    ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", type=Path)
@click.option("--batch-size", default=64)
@click.option("--leaving", default=0.55, help="The share of its images that each exit answers.")
def main(model: Path, batch_size: int, leaving: float) -> None:
    counters = importlib.import_module("counters").counters
    row = count(model, Device("cuda", 1, batch_size, compiles=True), leaving, counters)
    print_table(HEADER, [row])
    if row[2:4] != ["0", "0"]:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
