import logging
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import tiny
from offramp.devices.choosing import Device
from offramp.devices.sessions import open_session
from offramp.format import metadata
from offramp_export import export
from offramp_export.lanes import passes
from offramp_export.lanes.exits import Lane, whole
from offramp_export.lanes.features import Features
from offramp_export.options import Options
from offramp_export.pipeline import open_job
from offramp_export.plan import screening, survey

OPTIONS = {"preprocess": "inception", "device": "cpu", "alpha": 0.05}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OFFRAMP_CACHE", str(tmp_path / "cache"))


def test_images_are_decoded_once_and_hopeless_exits_see_only_a_sample(
    backbone_file, train, tmp_path, monkeypatch
):
    decoded, seen, read, extract = Counter(), {}, metadata.read_image, Features.extract

    def note(features, exits, pictures):
        exits = list(exits)
        seen.update({exit: max(seen.get(exit, 0), len(pictures)) for exit in exits})
        extract(features, exits, pictures)

    monkeypatch.setattr(
        metadata, "read_image", lambda x, *rest: decoded.update([str(x)]) or read(x, *rest)
    )
    monkeypatch.setattr(Features, "extract", note)
    monkeypatch.setattr(screening, "_FIRST_IMAGES", 120)
    export(backbone_file, train, tmp_path / "out", min_size=32, **OPTIONS)
    assert [decoded[str(path)] for path in train.glob("*/*")] == [1] * 300
    sizes = Counter(seen.values())
    assert sizes.keys() == {120, 300}
    assert sizes[120] > sizes[300] / 2


def test_a_sample_holds_the_smaller_ones_and_outlasts_added_images(backbone_file, train):
    with open_job(backbone_file, train, Options(**OPTIONS)) as job:
        small, large = (set(job.split.sample(size, 0).pictures) for size in (60, 150))
        before = set(job.split.take(np.flatnonzero(np.arange(300) % 10)).sample(60, 0).pictures)
    assert small < large
    assert len(before & small) > 48


def spots(folder, place_of):
    """A bright spot on uneven noise. `place_of` gives its corner, or None for none."""
    random = np.random.default_rng(0)
    for number in range(160):
        pixels = random.normal(random.uniform(80, 120, 3), random.uniform(4, 14), (96, 96, 3))
        if (place := place_of(number % 2, random)) is not None:
            pixels[place[0] : place[0] + 2, place[1] : place[1] + 2] = 255
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{number % 2}/{number}.bmp"
        )
    return folder


@pytest.mark.parametrize(
    ("pooling", "place_of"),
    [
        ("max-average", lambda label, random: random.integers(4, 88, 2) if label else None),
        ("grid", lambda label, random: random.integers(4, 40, 2) + 48 * label),
    ],
)
def test_the_pooling_is_chosen_from_the_images(backbone_file, tmp_path, pooling, place_of):
    data = spots(tmp_path / "data", place_of)
    options = {**OPTIONS, "exits": "stem", "precision": "fp32"}
    assert export(backbone_file, data, tmp_path / "out", **options)[0].pooling == pooling
    (given,) = export(backbone_file, data, tmp_path / "out", pooling="average", **options)
    assert given.pooling == "average"


def test_it_says_why_a_faster_int8_is_not_used(backbone_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(survey, "_speed_up", lambda *_: 2.5)
    with caplog.at_level(logging.INFO, "offramp_export"):
        data = tiny.write_pictures(tmp_path / "data", each=10)
        (stage,) = export(backbone_file, data, tmp_path / "out", **OPTIONS)
    assert stage.precision == "fp32"
    assert "tiny.onnx stays in FP32 at 96 px, though INT8 is 2.5 times as fast" in caplog.text
    assert "shown to keep alpha" in caplog.text


@pytest.mark.parametrize("gpu", ["equal", "different", "broken"])
def test_a_gpu_computes_features_only_if_it_gives_the_cpus(backbone_file, train, monkeypatch, gpu):
    """A session on the CPU stands in for the GPU's."""
    images = Counter()

    class Session:
        def __init__(self, graph, device):
            assert device.exact == (device.kind == "cuda")
            if device.exact and gpu == "broken":
                raise RuntimeError("out of memory")
            self.kind, self.real = device.kind, open_session(graph, Device("cpu", 1, 1))

        def run(self, names, feeds):
            images[self.kind] += len(feeds["image"])
            error = 1.01 if self.kind == "cuda" and gpu == "different" else 1
            return [error * each for each in self.real.run(names, feeds)]

    with open_job(backbone_file, train, Options(**OPTIONS)) as job:
        monkeypatch.setattr(passes, "find_obstacle", lambda: None)
        monkeypatch.setattr(passes, "open_session", Session)
        job.features.of(whole(Lane.native(job.backbones[0]), "average"), job.split.pictures)
    assert (images["cuda"] > 300, images["cpu"] >= 300) == (gpu == "equal", gpu != "equal")


@pytest.mark.parametrize(("period", "side"), [(2, 192), (24, 96)])
def test_a_larger_size_is_taken_only_if_the_detail_pays(backbone_file, tmp_path, period, side):
    """Lines that are one pixel wide are gone once the picture is halved."""
    random = np.random.default_rng(0)
    lines = np.tile(np.arange(192) % period < period / 2, (192, 1))[..., np.newaxis]
    for number in range(80):
        pixels = (
            random.normal(100, 20, (192, 192, 3)) + 30 * (lines, lines.swapaxes(0, 1))[number % 2]
        )
        (tmp_path / f"data/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            tmp_path / f"data/{number % 2}/{number}.bmp"
        )
    last = export(backbone_file, tmp_path / "data", tmp_path / "out", **OPTIONS | {"alpha": 0.01})[
        -1
    ]
    assert last.exit.endswith(f"@{side}") and last.preprocessing.size == (side, side)
    assert last.estimated_accuracy > 0.95
