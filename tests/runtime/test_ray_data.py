import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from offramp.errors import UsageError
from offramp.images.reading import read_image
from offramp.ray_data import Predictor

DOCS = Path(__file__).parents[2] / "docs/ray.md"

START = """
import ray

ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 * 2**20)
"""
KEEP_COLUMNS = """
import pyarrow.parquet as pq

ray.data.from_arrow(pq.read_table("typed.parquet")).map_batches(
    Predictor,
    fn_constructor_kwargs={"model": os.path.abspath("model")},
    compute=ray.data.ActorPoolStrategy(size=1),
    batch_format="pyarrow",
).write_parquet("typed")
"""
TYPED = {
    "id": pa.array([2**53 + 1, None]),
    "taken": pa.array([0, None], pa.timestamp("us", "Asia/Tokyo")),
    "sizes": pa.array([[1, None], None]),
}
KILL_A_WORKER = """
import signal

class Doomed(Predictor):
    calls = 0

    def __call__(self, batch):
        answers = super().__call__(batch)
        self.calls += 1
        if self.calls == 5 and not os.path.exists("killed"):  # part way through a later block
            open("killed", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return answers

paths = [os.path.abspath(f"images/{name}") for name in os.listdir("images")]
rows = [{"path": path, "file": path} for path in paths]
ray.data.from_items(rows, override_num_blocks=4).map_batches(
    Doomed,
    fn_constructor_kwargs={"model": os.path.abspath("model"), "column": "file", "top_k": 2},
    compute=ray.data.ActorPoolStrategy(size=1),
    batch_size=11,
).write_parquet("survived")
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory, model_folder, held_out_paths):
    """The folder in which one local Ray ran the documented example, and then lost a worker."""
    folder = tmp_path_factory.mktemp("ray")
    (folder / "model").symlink_to(model_folder)
    (folder / "images").mkdir()
    for number, path in enumerate(held_out_paths):
        shutil.copy(path, folder / f"images/{number}.bmp")
    (folder / "images/cut.bmp").write_bytes(held_out_paths[0].read_bytes()[:200])
    (folder / "images/notes.txt").write_text("no picture")
    pq.write_table(pa.table({"bytes": [b"", b""], **TYPED}), folder / "typed.parquet")
    # Without this file in its home, Ray asks cloud metadata addresses even with reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    private = {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, on Linux too
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, workers install the project
    }
    (example,) = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)
    command = [sys.executable, "-c", START + example + KEEP_COLUMNS + KILL_A_WORKER]
    subprocess.run(command, cwd=folder, env=os.environ | private, check=True, timeout=300)
    return folder


def check_row(row, expected):
    assert (row["label"], row["exit"], row["error"]) == (
        expected.label,
        expected.exit,
        expected.error,
    )
    assert row["probability"] == pytest.approx(expected.probability, abs=1e-5)
    ranked = {each["label"]: each["probability"] for each in row.get("top_k") or []}
    assert ranked == pytest.approx(dict(expected.top_k), abs=1e-5)


def test_ray_answers_each_file_once_as_predict_does_even_if_a_worker_is_killed(job, model):
    paths = sorted((job / "images").iterdir(), key=lambda path: path.name)
    expected = list(model.predict_many(paths, top_k=2))
    assert [each.error is not None for each in expected[-3:]] == [False, True, True]
    assert (job / "killed").exists()
    for output in ("predictions", "survived"):
        table = pq.read_table(job / output).sort_by("path")
        assert table.column_names == [
            "path",
            "label",
            "probability",
            "exit",
            "error",
            "reason",
            "top_k",
        ]
        assert [Path(path).name for path in table["path"].to_pylist()] == [p.name for p in paths]
        for row, prediction in zip(table.to_pylist(), expected, strict=True):
            check_row(row, prediction)


@pytest.fixture(scope="module")
def predictor(model_folder):
    return Predictor(model_folder, device="cpu")


def test_read_only_arrays_are_classified_and_other_columns_kept(predictor, model, held_out_paths):
    pixels = np.stack([read_image(path, (40, 56)) for path in held_out_paths[::30]])
    pixels.flags.writeable = False
    boxes = np.arange(2 * len(pixels)).reshape(-1, 2)
    rows = predictor({"bytes": pixels, "box": boxes}).to_pylist()
    assert [row["box"] for row in rows] == boxes.tolist()
    for row, image in zip(rows, pixels, strict=True):
        check_row(row, model.predict(image))


def test_a_batch_of_errors_has_the_schema_of_a_good_one(predictor, held_out_paths):
    good = predictor({"bytes": np.array([held_out_paths[0].read_bytes()], object)})
    bad = predictor({"bytes": np.array([b"", None], object)})
    assert bad.schema == good.schema
    assert bad["label"].null_count == 2
    assert bad["error"][0].as_py() == "the file is empty"


@pytest.mark.parametrize(
    ("columns", "message"),
    [(["image", "id"], "one of image, id"), (["bytes", "label"], "overwrite the column 'label'")],
)
def test_wrong_columns_are_named(predictor, columns, message):
    with pytest.raises(UsageError, match=message):
        predictor({name: np.array([b""], object) for name in columns})


def test_kept_columns_come_through_ray_as_they_were(job):
    table = pq.read_table(job / "typed").sort_by("id")
    assert table.select(list(TYPED)) == pq.read_table(job / "typed.parquet", columns=list(TYPED))


@pytest.mark.parametrize("name", ["id", "taken"])
def test_a_column_that_numpy_batches_have_altered_is_refused(predictor, name):
    altered = TYPED[name].to_numpy(zero_copy_only=False)
    with pytest.raises(UsageError, match='batch_format="pyarrow"'):
        predictor({"bytes": np.array([b"", b""], object), name: altered})


@pytest.mark.parametrize("sizes", [[(40, 56), (40, 56)], [(40, 56), (30, 20)]])
def test_arrow_batches_may_hold_rays_tensors(predictor, model, held_out_paths, sizes):
    from ray.data.extensions import ArrowTensorArray

    images = [read_image(path, size) for path, size in zip(held_out_paths, sizes, strict=False)]
    rows = predictor(pa.table({"bytes": ArrowTensorArray.from_numpy(images)})).to_pylist()
    for row, image in zip(rows, images, strict=True):
        check_row(row, model.predict(image))
