"""calibration.npz: what it takes to set thresholds again without the backbone."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from offramp.auditing import LOOKS
from offramp.errors import ModelError
from offramp.format.folder import CALIBRATION
from offramp.format.metadata import StageInfo
from offramp_calibrate.evidence import UNKNOWN, Evidence, Floats, Integers, Outcomes
from offramp_calibrate.samples import Picture
from offramp_calibrate.sketches import Sketches, stacked

_IMAGES = ("hashes", "classes", "group_names", "fitted")
_EVIDENCE = ("labels", "groups", "reference", "last_is_reference", "mimics_classifier")
_LATER = ("risk", "newest", "previous", "rounds", "altered")  # the first release wrote none of them


@dataclass(frozen=True)
class Record:
    """Every image that the model has met. It holds no path and no pixels."""

    hashes: NDArray[np.bytes_]
    sketches: Sketches  # signatures, or in format 1 outlines
    classes: Integers  # the label, or the likeliest one, within which duplicates are sought
    group_names: NDArray[np.bytes_]  # digests of the data list's groups, empty for none
    fitted: NDArray[np.bool_]  # whether the heads were fitted on the image
    evidence: Evidence  # on those of the images that have out-of-fold scores
    looks: Floats  # the last so many images × `LOOKS`; format 1 kept none
    has_outlines: bool = False

    def sketches_of(self, pictures: Sequence[Picture]) -> Sketches:
        """Of the kind that can be compared with its own."""
        return stacked(x.outline if self.has_outlines else x.signature for x in pictures)

    def save(self, folder: Path, export_id: str) -> None:
        arrays = {name: getattr(self, name) for name in _IMAGES}
        arrays["outlines" if self.has_outlines else "signatures"] = self.sketches
        arrays["looks"] = self.looks
        arrays |= {name: getattr(self.evidence, name) for name in _EVIDENCE}
        arrays |= {x: value for x in _LATER if (value := getattr(self.evidence, x)) is not None}
        for number, exit in enumerate(self.evidence.exits, 1):
            arrays |= {f"exit_{number}_{name}": getattr(exit, name) for name in _OUTCOMES}
        np.savez_compressed(folder / CALIBRATION, export_id=export_id, **arrays)

    @classmethod
    def load(cls, folder: Path, stage: StageInfo) -> Record:
        path = folder / CALIBRATION
        try:
            with np.load(path, allow_pickle=False) as arrays:
                if arrays["export_id"] != stage.export_id:
                    raise ModelError(f"{path} belongs to another export or calibration.")
                exits = [
                    Outcomes(*(arrays[f"exit_{number}_{name}"] for name in _OUTCOMES))
                    for number in range(1, stage.stage_count + 1)
                ]
                stored = [*_EVIDENCE, *(name for name in _LATER if name in arrays)]
                evidence = Evidence(exits=exits, **{name: arrays[name][()] for name in stored})
                if evidence.newest is None and (added := evidence.reference == UNKNOWN).any():
                    evidence = replace(evidence, newest=added)
                has_outlines = "outlines" in arrays
                sketches = arrays["outlines" if has_outlines else "signatures"]
                images = {name: arrays[name] for name in _IMAGES}
                images["looks"] = arrays.get("looks", np.empty((0, len(LOOKS)), np.float32))
                return cls(
                    sketches=sketches, evidence=evidence, has_outlines=has_outlines, **images
                )
        except ModelError:
            raise
        except Exception as error:  # NumPy, zipfile and zlib each have their own for damage
            raise ModelError(
                f"{path} is missing or damaged. Prediction does without it; this needs it."
            ) from error


_OUTCOMES = [field.name for field in fields(Outcomes)]
