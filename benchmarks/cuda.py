"""A GPU's first run: the GPU tests, then exports that are checked and timed beside whole networks.

    python -m benchmarks.cuda CALTECH_101 resnet50.onnx mobilenetv4.onnx+resnet50.onnx

Each argument after the data is one export's backbones, joined by +. The last of them is the whole
network to beat. ONNX files that `python -m benchmarks.backbones` wrote need no TensorFlow and no
network. Times run from decoded images in host memory to labels. The status is 1 if a check fails.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from numpy.typing import NDArray

import offramp
from benchmarks.held_out import reference_answers
from benchmarks.splits import shuffled, split, write_list
from offramp.data.datasets import Dataset, read_dataset
from offramp.devices.choosing import choose_device
from offramp.devices.cuda.availability import PROVIDER
from offramp.devices.executors import IMAGE, SCORES
from offramp.devices.timing import time_steps
from offramp.errors import OfframpError
from offramp.format.folder import read_stages, stage_path
from offramp.terminal import print_table
from offramp_calibrate.publishing import publishing
from offramp_calibrate.samples import class_numbers
from offramp_export import export
from offramp_export.options import Options
from offramp_export.pipeline import make_plan, open_job
from offramp_export.write.folder import write_model

Images = Sequence[NDArray[np.uint8]]
Labels = NDArray[np.integer]
Runner = Callable[[Images], Labels]

PLANNED_BATCH = {1: 1, 64: 64, 256: 64}  # each batch size timed, and that of the plan it runs
TARGETS = {1: "1.3", 64: "3"}  # times the tuned ResNet-50, on an H100
TIMED_AT_BATCH_1 = 500
GPU_TESTS = Path(__file__).parents[1] / "tests/runtime/test_cuda.py"
CHECKED_IMAGES, LEAST_AGREEMENT = 200, 0.98  # rounding may tip an image that is near a tie
HEADER = [
    "backbones", "batch", "plan", "ms an image", "× default", "× tuned", "target",
    "accuracy", "reference", "same as CPU", "checks",
]  # fmt: skip


def cascade_labels(model: offramp.Model, images: Images) -> Labels:
    labels = np.full(len(images), -1)
    for answer in model.answers(map(dict, batched(enumerate(images), model.device.batch_size))):
        labels[answer.ticket] = answer.scores.argmax()
    return labels


def cascade(folder: Path, device: str, batch_size: int) -> Runner:
    return partial(cascade_labels, offramp.load(folder, device, batch_size=batch_size))


def default_session(folder: Path, device: str, batch_size: int) -> Runner:
    """A model of one stage, in a session with no option set."""
    import onnxruntime  # after offramp, which turns its telemetry off

    provider = PROVIDER if device == "cuda" else "CPUExecutionProvider"
    session = onnxruntime.InferenceSession(stage_path(folder, 1), providers=[provider])
    if provider not in session.get_providers():
        raise click.ClickException("The default session fell back to the CPU.")

    def labels(images: Images) -> Labels:
        batches = ({IMAGE: np.stack(batch)} for batch in batched(images, batch_size))
        return np.concatenate([session.run([SCORES], feed)[0].argmax(1) for feed in batches])

    return labels


def run_alone(runner: Runner, images: Images, timed: int) -> tuple[Labels, float]:
    """Its labels, and its milliseconds an image on the first `timed`.

    A card is steady but small, so contenders do not take turns: each is freed before the next.
    """

    def once() -> Iterator[Labels]:
        yield runner(images[:timed])

    return runner(images), time_steps([once], seconds=0)[0][0] / timed


class Exported(NamedTuple):
    folder: Path
    images: Images  # the test images
    truth: Labels
    reference_accuracy: float
    on_cpu: Labels  # of the first images


def export_plan(
    specs: Sequence[str], train: Path, test: Dataset, options: Options, out: Path
) -> Exported:
    with open_job(specs, train, options) as job:
        plan = make_plan(job)
        with publishing(out) as draft:
            write_model(draft, plan)
        pictures = job.networks.pixels.read(test)
        truth = class_numbers([picture.label for picture in pictures], job.task.classes)
        reference = float(np.mean(reference_answers(plan, pictures) == truth))
        images = [np.array(job.networks.pixels[picture]) for picture in pictures]
    return Exported(out, images, truth, reference, cascade(out, "cpu", 8)(images[:CHECKED_IMAGES]))


def export_whole(spec: str, train: Path, device: str, work: Path) -> None:
    for precision in ("fp32", "fp16"):
        export(spec, train, work / precision, exits="last", precision=precision, device=device)


def measure(
    specs: Sequence[str], train: Path, test: Dataset, device: str, alpha: float, work: Path
) -> Iterator[list[str]]:
    """The table's rows for one set of backbones, whose whole network is in `work` already."""
    plans = {
        size: export_plan(
            specs, train, test, Options(alpha=alpha, device=device, batch_size=size),
            work / f"{size}",
        )
        for size in dict.fromkeys(PLANNED_BATCH.values())
    }  # fmt: skip
    for size, planned in PLANNED_BATCH.items():
        folder, images, truth, reference, on_cpu = plans[planned]
        # Whole batches only, so that the default session never has to plan for another shape.
        timed = min(TIMED_AT_BATCH_1 if size == 1 else len(images) // size * size, len(images))
        timed = timed or len(images)
        labels, own = run_alone(cascade(folder, device, size), images, timed)
        peer = partial(run_alone, images=images[:timed], timed=timed)
        in_fp32, default = peer(default_session(work / "fp32", device, size))
        in_fp16, tuned = peer(cascade(work / "fp16", device, size))
        accuracy, agreement = np.mean(labels == truth), np.mean(labels[:CHECKED_IMAGES] == on_cpu)
        checks = {
            "accuracy": accuracy >= reference - alpha,
            "CPU": agreement >= LEAST_AGREEMENT,
            "FP16": np.mean(in_fp16 == in_fp32) >= LEAST_AGREEMENT,
        }
        failed = ", ".join(name for name, passed in checks.items() if not passed)
        yield [
            "+".join(Path(spec).stem for spec in specs),
            str(size),
            ", ".join(f"{stage.exit} {stage.precision}" for stage in read_stages(folder)[0]),
            f"{own:.3f}",
            *(f"{other / own:.2f}" for other in (default, tuned)),
            TARGETS.get(size, ""),
            *(f"{share:.1%}" for share in (accuracy, reference, agreement)),
            f"FAILED: {failed}" if failed else "ok",
        ]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("backbones", nargs=-1, required=True)
@click.option("--each", default=30, help="Training images a class. The rest are for the test.")
@click.option("--alpha", default=0.01, help="The accuracy that may be lost.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda")
def main(data: Path, backbones: Sequence[str], each: int, alpha: float, device: str) -> None:
    rows: list[list[str]] = []
    start = time.perf_counter()
    try:
        choose_device(device)  # or the GPU tests would skip, and so pass
        train, test = split(read_dataset(data, "fit"), each, seed=0)
        with subprocess.Popen([sys.executable, "-m", "pytest", "-q", GPU_TESTS]) as tests:
            for specs in (backbone.split("+") for backbone in backbones):
                with tempfile.TemporaryDirectory() as scratch:
                    listed = write_list(train, Path(scratch, "train.csv"))
                    export_whole(specs[-1], listed, device, Path(scratch))
                    tests.wait()  # from here on, times count
                    rows += measure(specs, listed, shuffled(test), device, alpha, Path(scratch))
    except OfframpError as error:
        raise click.ClickException(str(error)) from error
    print_table(HEADER, rows)
    verdict = "FAILED" if tests.returncode else "passed"
    print(f"The tests {verdict}. All took {(time.perf_counter() - start) / 60:.1f} minutes.")
    if tests.returncode or any(row[-1] != "ok" for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
