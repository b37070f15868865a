"""Take pictures through a graph, as fast as this machine can."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from PIL import Image

from offramp.devices.choosing import Device
from offramp.devices.cuda.availability import find_obstacle
from offramp.devices.executors import IMAGE
from offramp.devices.sessions import open_session
from offramp.images.decoding import collect, workers
from offramp_calibrate.samples import Picture
from offramp_export.graph.walking import serialised
from offramp_export.lanes.pixels import Pixels, PixelStore

log = logging.getLogger(__name__)

_FEWEST_FOR_GPU, _COMPARED_IMAGES, _GPU_BATCH = 128, 16, 16
_SAME_NUMBERS = 1e-3  # of the outputs' spread over the images; the cache rounds by about as much

Views = Callable[[Pixels], list[Pixels]]
"""The forms of a picture over which its outputs are averaged."""


def upright(pixels: Pixels) -> list[Pixels]:
    return [pixels]


def quarter_turns(pixels: Pixels) -> list[Pixels]:
    """Each is stretched back to the picture's own shape."""
    image = Image.fromarray(pixels)
    turned = (image.rotate(angle, expand=True) for angle in (0, 90, 180, 270))
    return [np.asarray(each.resize(image.size)) for each in turned]


def run_pass(
    graph: ir.Model, pictures: Sequence[Picture], pixels: PixelStore, device: Device,
    views: Views = upright,
) -> Iterator[tuple[NDArray[Any], ...]]:  # fmt: skip
    """Each picture's outputs. A CPU does the most with each thread on a batch of its own."""
    threads = device.threads if device.kind == "cpu" else 1
    shape = graph.graph.inputs[0].shape
    batch_size = 1 if shape and shape[0] == 1 else device.batch_size
    session = open_session(serialised(graph), replace(device, threads=1))

    def outputs_of(batch: Sequence[Picture]) -> list[NDArray[Any]]:
        by_view = zip(*(views(pixels[picture]) for picture in batch), strict=True)
        results = [session.run(None, {IMAGE: np.stack(view)}) for view in by_view]
        return [np.mean(each, axis=0) for each in zip(*results, strict=True)]

    with workers(threads, "offramp-pass") as pool:
        started = (pool.submit(outputs_of, x).result for x in batched(pictures, batch_size))
        for outputs in collect(started, ahead=8 * threads):
            yield from zip(*outputs, strict=True)


def fastest_equal_device(
    graph: ir.Model, pictures: Sequence[Picture], pixels: PixelStore, device: Device
) -> Device:
    """A GPU in place of the CPU, if there is one and it gives this graph the CPU's numbers."""
    if device.kind != "cpu" or len(pictures) < _FEWEST_FOR_GPU or find_obstacle():
        return device

    def outputs_on(each: Device) -> list[NDArray[Any]]:
        results = run_pass(graph, pictures[:_COMPARED_IMAGES], pixels, each)
        return [np.stack(column) for column in zip(*results, strict=True)]

    gpu = Device("cuda", device.threads, _GPU_BATCH, exact=True)
    try:
        pairs = list(zip(outputs_on(gpu), outputs_on(device), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        log.info("The GPU cannot take this pass, so the CPU does: %s", error)
        return device
    norm = np.linalg.norm
    is_equal = all(norm(a - b) <= _SAME_NUMBERS * norm(b - b.mean(axis=0)) for a, b in pairs)
    return gpu if is_equal else device
