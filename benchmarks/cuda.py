"""Export for a GPU, check the answers, and time the cascade against the whole network.

    python -m benchmarks.cuda CALTECH_101 hf://timm/resnet50.a1_in1k inception.keras=inception

A backbone is a SPEC, with =PREPROCESS after it if it is a file. Times run from decoded images in
host memory to labels. The exit status is 1 if any check fails.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import offramp
from benchmarks.splits import split, write_list
from offramp.data.datasets import Dataset, read_dataset
from offramp.devices.choosing import choose_device
from offramp.devices.cuda.availability import PROVIDER
from offramp.devices.executors import IMAGE, SCORES
from offramp.devices.timing import time_steps
from offramp.errors import OfframpError
from offramp.format.folder import stage_path
from offramp.images.decoding import batched
from offramp.images.reading import read_image
from offramp.terminal import print_table
from offramp_export import export

Images = Sequence[NDArray[np.uint8]]
Labels = NDArray[np.int64]

PLANNED_BATCH = {1: 1, 64: 64, 256: 64}  # each batch size timed, and that of the plan it runs
TIMED_AT_BATCH_1 = 500
CHECKED_IMAGES, LEAST_AGREEMENT = 200, 0.98  # rounding may tip an image that is near a tie
HEADER = [
    "backbone", "batch", "plan", "ms an image", "× default", "× tuned",
    "accuracy", "reference", "same as CPU", "checks",
]  # fmt: skip


def cascade_labels(model: offramp.Model, images: Images) -> Labels:
    labels = np.full(len(images), -1)
    for answer in model.answers(map(dict, batched(enumerate(images), model.device.batch_size))):
        labels[answer.ticket] = answer.scores.argmax()
    return labels


def default_session(folder: Path, device: str, batch_size: int) -> Callable[[Images], Labels]:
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


def milliseconds(runners: Sequence[Callable[[Images], Labels]], images: Images) -> list[float]:
    def once(runner: Callable[[Images], Labels]) -> Iterator[Labels]:
        yield runner(images)

    laps = time_steps([partial(once, runner) for runner in runners], seconds=0)
    return [lap / len(images) for (lap,) in laps]


def measure(
    backbone: str, train: Path, test: Dataset, device: str, alpha: float, work: Path
) -> Iterator[list[str]]:
    """The table's rows for one backbone."""
    spec, _, preprocess = backbone.partition("=")

    def exported(name: str, **settings: Any) -> Path:
        settings |= {"preprocess": preprocess or None, "alpha": alpha, "device": device}
        export(spec, train, work / name, **settings)
        return work / name

    plans = {size: exported(f"{size}", batch_size=size) for size in {*PLANNED_BATCH.values()}}
    whole = {each: exported(each, exits="last", precision=each) for each in ("fp32", "fp16")}
    on_cpu = {size: offramp.load(folder, "cpu") for size, folder in plans.items()}
    recipe, classes = on_cpu[1].recipe, on_cpu[1].classes
    order = np.random.default_rng(0).permutation(len(test.paths))  # a stream mixes the classes
    images = [read_image(test.paths[row], recipe.size, recipe.fit) for row in order]
    truth = np.array([classes.index(test.labels[row]) for row in order])

    references, cpu_labels = {}, {}
    for size, model in on_cpu.items():
        exit = model.stages[0].origin.reference.rpartition(" ")[0]
        folder = exported(f"reference_{size}", exits=[exit], precision="fp32")
        references[size] = np.mean(default_session(folder, device, 64)(images) == truth)
        cpu_labels[size] = cascade_labels(model, images[:CHECKED_IMAGES])

    for size, planned in PLANNED_BATCH.items():
        model = offramp.load(plans[planned], device, batch_size=size)
        cascade = partial(cascade_labels, model)
        default = default_session(whole["fp32"], device, size)
        tuned = partial(cascade_labels, offramp.load(whole["fp16"], device, batch_size=size))
        labels, checked = cascade(images), images[:CHECKED_IMAGES]
        accuracy = np.mean(labels == truth)
        agreement = np.mean(labels[:CHECKED_IMAGES] == cpu_labels[planned])
        checks = {
            "accuracy": accuracy >= references[planned] - alpha,
            "CPU": agreement >= LEAST_AGREEMENT,
            "FP16": np.mean(tuned(checked) == default(checked)) >= LEAST_AGREEMENT,
        }
        failed = ", ".join(name for name, passed in checks.items() if not passed)
        # Whole batches only, so that the default session never has to plan for another shape.
        count = TIMED_AT_BATCH_1 if size == 1 else len(images) // size * size or len(images)
        own, *others = milliseconds([cascade, default, tuned], images[:count])
        yield [
            Path(spec).name,
            str(size),
            ", ".join(f"{stage.exit} {stage.precision}" for stage in model.stages),
            f"{own:.3f}",
            *(f"{other / own:.2f}" for other in others),
            *(f"{share:.1%}" for share in (accuracy, references[planned], agreement)),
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
    try:
        choose_device(device)
        train, test = split(read_dataset(data, "fit"), each, seed=0)
        for backbone in backbones:
            with tempfile.TemporaryDirectory() as scratch:
                listed = write_list(train, Path(scratch, "train.csv"))
                rows += measure(backbone, listed, test, device, alpha, Path(scratch))
    except OfframpError as error:
        raise click.ClickException(str(error)) from error
    print_table(HEADER, rows)
    if any(row[-1] != "ok" for row in rows):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
