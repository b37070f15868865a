"""The model folder: which files it holds, and the check that they belong together."""

import hashlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offramp.errors import ModelError
from offramp.files import raise_if_forbidden
from offramp.format.metadata import StageInfo
from offramp.format.stage_files import read_stage

WEIGHTS = "weights.bin"
CALIBRATION = "calibration.npz"
_PIECE_BYTES = 2**23


def stage_path(folder: Path, number: int) -> Path:
    return folder / f"stage_{number}.onnx"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class StageGraph(NamedTuple):
    """A stage in memory. ONNX Runtime would map a file, and crash if that were then replaced."""

    graph: bytes
    weights: memoryview  # the contents of WEIGHTS, which all the stages share


class Contents(NamedTuple):
    stages: tuple[StageInfo, ...]
    graphs: list[StageGraph]


def read_folder(folder: Path) -> Contents:
    """Everything but the calibration record, once it is known to be one whole, unaltered export."""
    with reading_folder(folder) as contents:
        return contents


@contextmanager
def reading_folder(folder: Path) -> Iterator[Contents]:
    """The weights are still being hashed in the block, so are known to be sound only after it."""
    stages, graphs = read_stages(folder)
    path, digest = _member(folder / WEIGHTS), hashlib.sha256()
    with ThreadPoolExecutor(1, "offramp-hash") as pool:
        weights = _read_in_pieces(path, lambda piece: pool.submit(digest.update, piece))
        try:
            yield Contents(tuple(stages), [StageGraph(graph, weights) for graph in graphs])
        finally:  # damage is also the cause of whatever the block raised
            if pool.submit(digest.hexdigest).result() != stages[0].weights_sha256:
                raise ModelError(
                    f"{path} is cut short, altered or from another export. Copy the model again."
                )


def _read_in_pieces(path: Path, on_piece: Callable[[memoryview], object]) -> memoryview:
    with path.open("rb") as file:
        # NumPy asks Linux for huge pages, which are quicker to fill and to free.
        content = np.zeros(os.fstat(file.fileno()).st_size, np.uint8).data
        for start in range(0, len(content), _PIECE_BYTES):
            piece = content[start : start + _PIECE_BYTES]
            file.readinto(piece)
            on_piece(piece)
    return content.toreadonly()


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
