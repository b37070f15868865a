import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_cpu_extra_alone_predicts(source, model, held_out_paths, tmp_path):
    def run(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=tmp_path).stdout

    address = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        address = next(tmp_path.glob("*.whl")).as_uri()
    run(*UV, "venv", "--quiet", "--python", sys.executable, "light")
    run(*UV, "pip", "install", "--quiet", "--python", "light", f"offramp[cpu] @ {address}")

    installed = json.loads(run(*UV, "pip", "list", "--python", "light", "--format", "json"))
    assert {each["name"] for each in installed}.isdisjoint(
        {"tensorflow", "onnx", "scikit-learn", "scipy"}
    )
    row = json.loads(run("light/bin/offramp", "predict", model.folder, held_out_paths[0], "--json"))
    assert row["label"] == model.predict(held_out_paths[0]).label
