import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.promise.populations import scores_of


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks.promise", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    path, labels = tmp_path_factory.mktemp("scores") / "scores.npz", np.arange(3000) % 4
    np.savez(
        path,
        labels=labels,
        scores=np.round(np.array(scores_of(labels, [3, 5, 7, 9])) * 1000).astype(np.int16),
        step=0.001,
        backbone=["small", "small", "strong", "strong"],
        size=[96, 224, 96, 224],
        depth=[0] * 4,
        reach=[0.5, 1, 8, 20],
        toll=[0.1] * 4,
    )
    return path


def test_a_small_backbone_in_front_saves_time(scores):
    alone, both = (
        json.loads(benchmark("--scores", scores, "--backbones", x, "--draws", 4).stdout)
        for x in ("strong", "small,strong")
    )
    assert both["mean_ms"] < alone["mean_ms"] / 2
    assert both["over_alpha"] == 0 < both["mean_loss"] < 0.01


def test_a_wrong_backbone_is_named(scores):
    result = benchmark("--scores", scores, "--backbones", "s")
    assert (result.returncode, "small, strong" in result.stderr) == (2, True)


def test_it_reads_the_scores_that_it_writes(backbone_file, train, tmp_path):
    file, settings = tmp_path / "tiny.npz", ["--alpha", 0.1]
    source = ["--backbone", backbone_file, "--data", train, "--preprocess", "inception"]
    assert benchmark("--write", file, *source, *settings).returncode == 0
    with np.load(file) as written:
        assert written["scores"].shape[1:] == (300, 3)
        assert (written["scores"].argmax(axis=2) == written["labels"]).mean(axis=1).max() > 0.7
    result = json.loads(
        benchmark("--scores", file, "--images", 300, "--draws", 2, *settings).stdout
    )
    assert result["mean_loss"] < 0.1
