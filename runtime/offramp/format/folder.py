"""The model folder: which files it holds, and the check that they belong together."""

import hashlib
from pathlib import Path

from offramp.errors import ModelError
from offramp.format.metadata import StageInfo
from offramp.format.stage_files import read_stage

WEIGHTS = "weights.bin"
CALIBRATION = "calibration.npz"


def stage_path(folder: Path, number: int) -> Path:
    return folder / f"stage_{number}.onnx"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_folder(folder: Path) -> tuple[StageInfo, ...]:
    """The metadata of every stage, once the folder is known to be one whole, unaltered export."""
    if not folder.is_dir():
        raise ModelError(f"{folder} is not a folder. Give the folder that `offramp export` wrote.")
    first = read_stage(_member(stage_path(folder, 1)))[1]
    stages = [first]
    for number in range(2, first.stage_count + 1):
        stages.append(read_stage(_member(stage_path(folder, number)))[1])
    for number, stage in enumerate(stages, 1):
        if stage.export_id != first.export_id:
            raise ModelError(
                f"{stage_path(folder, number)} and {stage_path(folder, 1).name} come from "
                "different exports or calibrations. Copy the whole model again."
            )
        if stage.stage != number:
            raise ModelError(f"{stage_path(folder, number)} holds stage {stage.stage}.")
    if sha256_of(_member(folder / WEIGHTS)) != first.weights_sha256:
        raise ModelError(
            f"{folder / WEIGHTS} is cut short, altered or from another export. "
            "Copy the model again."
        )
    return tuple(stages)


def _member(path: Path) -> Path:
    if not path.is_file():
        raise ModelError(f"{path} is missing: {path.parent} is not a whole Offramp model.")
    if path.resolve().parent != path.parent.resolve():
        raise ModelError(f"{path} is a link that leads out of the model. Copy the file itself.")
    return path
