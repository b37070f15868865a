"""The model folder: which files it holds, and the check that they belong together."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from offramp.errors import ModelError
from offramp.files import raise_if_forbidden
from offramp.format.metadata import StageInfo
from offramp.format.stage_files import read_stage

WEIGHTS = "weights.bin"
CALIBRATION = "calibration.npz"


def stage_path(folder: Path, number: int) -> Path:
    return folder / f"stage_{number}.onnx"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class StageGraph(NamedTuple):
    """A stage in memory. ONNX Runtime would map a file, and crash if that were then replaced."""

    graph: bytes
    weights: bytes  # the contents of WEIGHTS, which all the stages share


class Contents(NamedTuple):
    stages: tuple[StageInfo, ...]
    graphs: list[StageGraph]


def read_folder(folder: Path) -> Contents:
    """Everything but the calibration record, once it is known to be one whole, unaltered export."""
    with reading_folder(folder) as contents:
        return contents


@contextmanager
def reading_folder(folder: Path) -> Iterator[Contents]:
    """The weights are hashed while the block runs, so they are known to be sound only after it."""
    stages, graphs = read_stages(folder)
    weights = _member(folder / WEIGHTS).read_bytes()
    with ThreadPoolExecutor(1, "offramp-hash") as pool:
        digest = pool.submit(hashlib.sha256, weights)
        try:
            yield Contents(tuple(stages), [StageGraph(graph, weights) for graph in graphs])
        finally:  # damage is also the cause of whatever the block raised
            if digest.result().hexdigest() != stages[0].weights_sha256:
                raise ModelError(
                    f"{folder / WEIGHTS} is cut short, altered or from another export. "
                    "Copy the model again."
                )


def read_stages(folder: Path) -> tuple[list[StageInfo], list[bytes]]:
    """The metadata and the graphs, which are small beside the weights."""
    if not folder.is_dir():
        raise_if_forbidden(folder)
        raise ModelError(f"{folder} is not a folder. Give the folder that `offramp export` wrote.")
    graphs: list[bytes] = []
    stages: list[StageInfo] = []
    while not stages or len(stages) < stages[0].stage_count:
        path = stage_path(folder, len(stages) + 1)
        graph, stage = read_stage(_member(path))
        graphs.append(graph)
        stages.append(stage)
        if stage.export_id != stages[0].export_id:
            raise ModelError(
                f"{path} and {stage_path(folder, 1).name} come from different exports or "
                "calibrations. Copy the whole model again."
            )
        if stage.stage != len(stages):
            raise ModelError(f"{path} holds stage {stage.stage}.")
    return stages, graphs


def _member(path: Path) -> Path:
    if not path.is_file():
        raise_if_forbidden(path)
        raise ModelError(f"{path} is missing: {path.parent} is not a whole Offramp model.")
    return path
