"""Time a model on the machine where it will run."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import batched, cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from offramp.devices.timing import time_steps
from offramp.model import Model


def benchmark(model: Model, images: Sequence[NDArray[np.uint8]]) -> dict[str, Any]:
    """Times are in milliseconds, from decoded images to labels."""
    size = model.device.batch_size
    batch = list(islice(cycle(images), size))
    (stage_times,) = time_steps([partial(model.every_stage, batch)], seconds=1)

    calls, exits = [], []
    for group in batched(images, size):
        start = time.perf_counter()
        predictions = [model.describe(answer) for answer in model.answers([dict(enumerate(group))])]
        calls.append(1000 * (time.perf_counter() - start))
        exits += [prediction.exit for prediction in predictions]
    return {
        "images": len(images),
        "device": model.device.kind,
        "threads": model.device.threads,
        "batch_size": size,
        "mean_ms": sum(calls) / len(images),
        "images_per_second": 1000 * len(images) / sum(calls),
        "median_batch_ms": float(np.median(calls)),
        "p99_batch_ms": float(np.quantile(calls, 0.99)),
        "stages": [
            {"exit": stage.exit, "ms": lap / size, "share": exits.count(stage.stage) / len(exits)}
            for stage, lap in zip(model.stages, stage_times, strict=True)
        ],
    }
