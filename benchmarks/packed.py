"""The packed file against the chain: answers, time, large photos, size and memory."""

import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from numpy.typing import NDArray
from PIL import Image

import offramp
from offramp.data.datasets import read_dataset
from offramp.devices.executors import IMAGE
from offramp.devices.sessions import Session
from offramp.devices.timing import time_steps
from offramp.images.reading import read_image
from offramp_export.packing import pack

LARGE_PIXELS = 6e6
TIMED_IMAGES, LARGE_IMAGES, MEMORY_IMAGES = 200, 200, 50

Pixels = NDArray[np.uint8]
Figures = dict[str, Any]

# Each runs in a process of its own, after `images` is loaded, and imports only what it needs.
PREDICTORS = {
    "packed": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
for image in images:
    session.run(None, {"image": image[None]})
""",
    "folder": """
import offramp
model = offramp.load(path, device="cpu")
for image in images:
    model.predict(image)
""",
    "backbone": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
(input,) = session.get_inputs()
for image in images:
    pixels = image.transpose(2, 0, 1) if input.shape[1] == 3 else image
    session.run(None, {input.name: pixels[None].astype(numpy.float32)})
""",
}
BEFORE = "import sys, numpy; path, images = sys.argv[1], numpy.load(sys.argv[2])"
# getrusage would count the memory of the process that started this one.
AFTER = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def answer(session: Session, model: offramp.Model, image: Pixels) -> tuple[str, int]:
    label, _, exit = session.run(None, {IMAGE: image[np.newaxis]})
    return model.classes[label.item()], exit.item()


def compare(
    session: Session, model: offramp.Model, files: Iterator[Path | bytes], labels: Sequence[str]
) -> Figures:
    """The chain reads each file itself; the packed model gets its pixels at their full size."""
    rows = []
    for file, truth in zip(files, labels, strict=True):
        label, exit = answer(session, model, read_image(file, None))
        chain = model.predict(file)
        rows.append(
            (label == chain.label, exit == chain.exit, label == truth, chain.label == truth)
        )
    names = ("same_label", "same_exit", "packed_accuracy", "chain_accuracy")
    return {"images": len(rows), **dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))}


def enlarged(path: Path) -> bytes:
    """The picture as a JPEG of a camera's size."""
    image, file = Image.fromarray(read_image(path, None)), io.BytesIO()
    scale = (LARGE_PIXELS / (image.width * image.height)) ** 0.5
    image.resize((round(image.width * scale), round(image.height * scale))).save(
        file, "JPEG", quality=95
    )
    return file.getvalue()


def times(session: Session, model: offramp.Model, images: Sequence[Pixels]) -> Figures:
    """From decoded pixels to a label. The two take turns, on all the images."""
    packed, chain = map(
        np.mean,
        time_steps(
            [
                partial(map, partial(answer, session, model), images),
                partial(map, model.predict, images),
            ],
            seconds=0,
        ),
    )
    return {"packed_ms": packed, "chain_ms": chain, "ratio": packed / chain}


def peak_mb(predictor: str, path: Path, images: Path) -> float:
    script = "\n".join([BEFORE, predictor, AFTER])
    return int(subprocess.check_output([sys.executable, "-c", script, path, images])) * 1024 / 1e6


def spread(count: int, most: int) -> list[int]:
    """Evenly spaced rows, so that a list sorted by class gives all its classes."""
    return [row * count // min(count, most) for row in range(min(count, most))]


def report(name: str, figures: Figures) -> None:
    print(json.dumps({name: {key: round(value, 4) for key, value in figures.items()}}), flush=True)


@click.command(help=__doc__)
@click.option("--model", "folder", required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--backbone",
    required=True,
    type=click.Path(exists=True, path_type=Path),
    help="The whole FP32 network, as an ONNX file.",
)
@click.option("--data", required=True, help="Labelled images.")
@click.option("--images", "most", type=click.IntRange(min=1), help="Use only so many of them.")
def main(folder: Path, backbone: Path, data: str, most: int | None) -> None:
    import onnxruntime  # after offramp, which turns its telemetry off

    dataset, model = read_dataset(data, "evaluate"), offramp.load(folder, "cpu", batch_size=1)

    def sample(limit: int) -> tuple[list[Path], list[str]]:
        rows = spread(len(dataset.paths), min(limit, most or limit))
        return [dataset.paths[row] for row in rows], [dataset.labels[row] for row in rows]

    def native(limit: int) -> list[Pixels]:
        return [model.recipe.read(path) for path in sample(limit)[0]]

    with tempfile.TemporaryDirectory() as scratch:
        packed = pack(folder, Path(scratch, "packed.onnx"), "cpu")
        # The chain's thread count, and no workers that spin on into the chain's turn.
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.intra_op_num_threads = model.device.threads
        session = onnxruntime.InferenceSession(packed, options, ["CPUExecutionProvider"])

        paths, labels = sample(len(dataset.paths))
        report("agreement", compare(session, model, iter(paths), labels))

        report("time_at_native_size", times(session, model, native(TIMED_IMAGES)))
        own_size = [read_image(path, None) for path in sample(TIMED_IMAGES)[0]]
        report("time_with_resizing", times(session, model, own_size))

        paths, labels = sample(LARGE_IMAGES)
        report("before_enlarging", compare(session, model, iter(paths), labels))
        report("large_photos", compare(session, model, map(enlarged, paths), labels))

        places = {"packed": packed, "folder": folder, "backbone": backbone}
        sizes = {
            "packed": packed.stat().st_size,
            "folder": sum(file.stat().st_size for file in folder.iterdir()),
            "backbone": onnx.load(backbone).ByteSize(),  # its weights may be in another file
        }
        report("size_mb", {name: size / 1e6 for name, size in sizes.items()})

        images = Path(scratch, "images.npy")
        np.save(images, native(MEMORY_IMAGES))
        peaks = {name: peak_mb(PREDICTORS[name], path, images) for name, path in places.items()}
        report("peak_memory_mb", peaks)


if __name__ == "__main__":
    main()
