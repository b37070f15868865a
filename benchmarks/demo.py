"""Lay out the demo's data: `python -m benchmarks.demo FOLDER` writes train/ and test/ in it."""

import shutil
import sys
from pathlib import Path

from benchmarks.solar_cells import solar_cells
from benchmarks.splits import shares_of, split

TRAINING_SHARE = 0.4


def main(folder: Path) -> None:
    cells = solar_cells()
    each = shares_of(cells, TRAINING_SHARE)
    for name, part in zip(("train", "test"), split(cells, each, seed=0), strict=True):
        for path, label in zip(part.paths, part.labels, strict=True):
            (folder / name / label).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name / label / path.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
