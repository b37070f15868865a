"""Whole commands, each in a process of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.interfaces.fixtures import CELLS_TRAINED, FOLDER_IMAGES, Fixtures
from benchmarks.results import Result

Command = Sequence[object]

_OFFRAMP = (sys.executable, "-m", "offramp")
_FEW_IMAGES, _PICTURES, _STARTS, _ROUNDS = 20, 20, 7, 3


def _script(name: str, *arguments: object) -> Command:
    return sys.executable, Path(__file__).parents[1] / "scripts" / f"with_{name}.py", *arguments


def run_in_turn(
    commands: Mapping[str, Command], rounds: int = 1, first_line: bool = False, **environment: str
) -> dict[str, float]:
    """The median milliseconds of each, to its end or to its first line of output."""
    environment |= {"PYTHONDONTWRITEBYTECODE": ""}  # or every start compiles its libraries again
    laps: dict[str, list[float]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * rounds:
        start = time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, env=os.environ | environment
        ) as process:
            assert process.stdout
            process.stdout.readline()
            first = time.perf_counter()
            process.stdout.read()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        laps[name].append(1000 * ((first if first_line else time.perf_counter()) - start))
    return {name: float(np.median(each)) for name, each in laps.items()}


def predicting(model: Path, folder: Path) -> Command:
    return *_OFFRAMP, "predict", model, folder


def _predictors(fixtures: Fixtures, model: Path, classes: int, folder: Path) -> dict[str, Command]:
    return {
        "Offramp": predicting(model, folder),
        "ORT FP32": _script("onnx_runtime", fixtures.peer(classes), folder),
        "OpenVINO INT8": _script("openvino", fixtures.openvino_peer(classes), folder),
    }


def start_up(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    folder = fixtures.caltech_folder(1)
    times = run_in_turn(_predictors(fixtures, fixtures.model, 102, folder), _STARTS, True)
    yield "process start to first label", {name: [each] for name, each in times.items()}
    # The time depends on the picture, since only the stages that it reaches are opened.
    folders = [
        fixtures.folder(f"picture{number}", [path])
        for number, path in enumerate(fixtures.test.paths[:_PICTURES])
    ]
    laps = [run_in_turn(_predictors(fixtures, fixtures.model, 102, x), 1, True) for x in folders]
    means = {name: [np.mean([each[name] for each in laps])] for name in times}
    yield f"the same, as a mean over {_PICTURES} pictures", means


def folders(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """Milliseconds an image, start-up included."""
    cells = fixtures.folder("cells", fixtures.cells[1].paths[: FOLDER_IMAGES // 4])
    for title, model, classes, folder in (
        ("Caltech-101 JPEGs", fixtures.model, 102, fixtures.caltech_folder(_FEW_IMAGES)),
        ("Caltech-101 JPEGs", fixtures.model, 102, fixtures.caltech_folder()),
        ("solar-cell PNGs", fixtures.cells_model, 2, cells),
        ("12-megapixel JPEGs", fixtures.model, 102, fixtures.photos),
    ):
        commands, count = _predictors(fixtures, model, classes, folder), len([*folder.iterdir()])
        if folder == fixtures.photos:
            commands["OpenVINO INT8, reduced decoding"] = (*commands.pop("OpenVINO INT8"), "draft")
        times = run_in_turn(commands, _ROUNDS)
        yield f"the command on {count} {title}", {name: [x / count] for name, x in times.items()}


def exporting(fixtures: Fixtures) -> Iterator[tuple[str, Result]]:
    """The peer fits a head on the last layer. To change alpha, there is only a second export."""
    train, rest = fixtures.cells
    peer = _script("scikit_learn", fixtures.peer(2048), train)  # it has as many outputs as features
    new = fixtures.folder("cells", rest.paths[: FOLDER_IMAGES // 4])
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "model")
        export = (
            *_OFFRAMP,
            "export",
            *(f"--backbone={spec}" for spec in fixtures.backbones),
            "--data",
            train,
            "--out",
            out,
        )
        cache = str(Path(scratch, "cache"))
        times = run_in_turn({"Offramp": export, "a LinearSVC script": peer}, OFFRAMP_CACHE=cache)
        yield f"export, {CELLS_TRAINED} images", {name: [each] for name, each in times.items()}
        if not (fixtures.work / "cells").exists():  # the other parts need it too
            shutil.copytree(out, fixtures.work / "cells")
        for title, option in (
            ("another alpha", ("--alpha", 0.02)),
            ("250 new images", ("--unlabelled", new)),
        ):
            commands = {"Offramp": (*_OFFRAMP, "calibrate", out, *option)}
            if option[0] == "--alpha":
                commands["export from the cache"] = (*export, *option)
            times = run_in_turn(commands, OFFRAMP_CACHE=cache)
            yield f"calibrate, {title}", {name: [each] for name, each in times.items()}
