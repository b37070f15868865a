"""The models, peers and images that the interfaces are timed on. Each is made once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.backbones import backbone_specs
from benchmarks.cases import Workshop
from benchmarks.headline import CASES, measure
from benchmarks.peers import network_graph, quantise_for_openvino
from benchmarks.solar_cells import solar_cells
from benchmarks.splits import shuffled, subset, write_list
from offramp.data.datasets import Dataset, read_dataset
from offramp.images.reading import read_image
from offramp_calibrate.publishing import publishing
from offramp_export import export
from offramp_export.lanes.exits import Lane, whole

CELLS_TRAINED, FOLDER_IMAGES = 600, 1000
_PHOTOS, _PHOTO_SIZE = 48, (4000, 3000)


class Fixtures:
    def __init__(self, shop: Workshop) -> None:
        self.shop, self.work = shop, shop.work
        self.backbones = backbone_specs(CASES["pair"].backbone, shop.work)

    @cached_property
    def model(self) -> Path:
        """Of 102 classes: the headline's first."""
        return self._made("pair-0", lambda _: measure(self.shop, "pair", CASES["pair"], 0))

    @cached_property
    def test(self) -> Dataset:
        return shuffled(read_dataset(self.model.with_suffix(".test.csv"), "evaluate"))

    @cached_property
    def cells(self) -> tuple[Path, Dataset]:
        """Two classes of grey PNGs: a list to train on, and the others."""
        cells = shuffled(solar_cells())
        train = write_list(subset(cells, range(CELLS_TRAINED)), self.work / "cells.train.csv")
        return train, subset(cells, range(CELLS_TRAINED, len(cells.paths)))

    @cached_property
    def cells_model(self) -> Path:
        return self._made(
            "cells", lambda out: export(self.backbones, self.cells[0], out, device="cpu")
        )

    def peer(self, classes: int, precision: str = "fp32") -> Path:
        """The whole ResNet-50 with a linear head, as one ONNX file that takes pixels."""

        def write(out: Path) -> None:
            with self.shop.open(CASES["resnet50"], 0, "resnet50") as (job, _):
                last = whole(Lane.native(job.backbones[0], precision), "global-average")
                out.write_bytes(network_graph(job.networks, last, classes))

        return self._made(f"peer-{classes}-{precision}.onnx", write)

    def openvino_peer(self, classes: int) -> Path:
        samples = [read_image(path, (224, 224)) for path in self.test.paths[:8]]
        saved = self.work / f"resnet50.224.{classes}.xml"
        return quantise_for_openvino(self.peer(classes).read_bytes(), samples, saved)

    def caltech_folder(self, count: int = FOLDER_IMAGES) -> Path:
        return self.folder("caltech", self.test.paths[:count])

    def folder(self, name: str, paths: Sequence[Path]) -> Path:
        def copy(out: Path) -> None:
            with publishing(out) as draft:
                for number, path in enumerate(paths):
                    (draft / f"{number:05}{path.suffix}").write_bytes(path.read_bytes())

        return self._made(f"folder-{name}-{len(paths)}", copy)

    @cached_property
    def photos(self) -> Path:
        """Test images enlarged to 12 megapixels, with noise to make them a camera's size."""

        def write(out: Path) -> None:
            noise = np.random.default_rng(0).normal(0, 4, (*_PHOTO_SIZE[::-1], 1)).astype(np.int16)
            with publishing(out) as draft:
                for number, path in enumerate(self.test.paths[:_PHOTOS]):
                    pixels = (read_image(path, _PHOTO_SIZE[::-1]) + noise).clip(0, 255)
                    Image.fromarray(pixels.astype(np.uint8)).save(
                        draft / f"{number}.jpg", quality=92
                    )

        return self._made("folder-photos", write)

    def _made(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (self.work / name).exists():
            make(self.work / name)
        return self.work / name
