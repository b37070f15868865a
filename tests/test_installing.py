import json
import shutil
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
        {"tensorflow", "onnx", "scikit-learn", "scipy", "pillow-heif"}
    )
    row = json.loads(run("light/bin/offramp", "predict", model.folder, held_out_paths[0], "--json"))
    assert row["label"] == model.predict(held_out_paths[0]).label


def environment(folder, python, *requirements):
    subprocess.run([*UV, "venv", "--quiet", "--python", python, folder], check=True)
    install = [*UV, "pip", "install", "--quiet", "--python", folder, *requirements]
    subprocess.run(install, check=True, cwd=ROOT)
    return folder / "bin/python"


def check_it_works(python, backbone_file, train, out):
    def offramp(*arguments):
        return subprocess.check_output([python, "-m", "offramp", *arguments], cwd=out.parent)

    options = "--preprocess", "inception", "--alpha", "0.05"
    offramp("export", "--backbone", backbone_file, "--data", train, "--out", out, *options)
    offramp("calibrate", out, "--alpha", "0.1")
    offramp("pack", out, "--out", "packed.onnx")
    offramp("serve", "--help")
    summary = offramp("evaluate", out, "--data", train, "--json", "--report", "report.html")
    assert json.loads(summary)["accuracy"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_make_installs_on_every_python(version, backbone_file, train, tmp_path):
    if not (found := shutil.which(f"python{version}")):
        pytest.skip(f"needs python{version}")
    extras = ".[cpu,export,tensorflow,serve,ray]"
    python = environment(tmp_path / "env", found, "--constraint", "constraints.txt", extras)
    subprocess.run([python, "-c", "import offramp_export.backbones.keras_source"], check=True)
    check_it_works(python, backbone_file, train, tmp_path / "model")


@pytest.mark.slow
def test_the_lowest_versions_work(backbone_file, train, tmp_path):
    extras = "--editable", ".[cpu,export,tensorflow,serve,ray]"
    python = environment(tmp_path / "env", sys.executable, "--resolution", "lowest-direct", *extras)
    imports = "import offramp.ray_data, offramp_export.backbones.keras_source"
    subprocess.run([python, "-c", imports], check=True)
    check_it_works(python, backbone_file, train, tmp_path / "model")
