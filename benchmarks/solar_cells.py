"""The solar cells of elpv-dataset (Buerhop-Lutz, Deitsch et al.; CC BY-NC-SA 4.0)."""

from importlib.resources import files
from pathlib import Path

from offramp.data.datasets import Dataset


def solar_cells() -> Dataset:
    """A cell counts as defective where its experts' probability of a defect is above a half."""
    folder = Path(str(files("elpv_dataset"))) / "data"
    rows = [line.split() for line in (folder / "labels.csv").read_text().splitlines()]
    labels = ["defective" if float(probability) > 0.5 else "working" for _, probability, _ in rows]
    return Dataset([folder / row[0] for row in rows], labels, [None] * len(rows))
