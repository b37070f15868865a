import http.client
import json
import re
import shlex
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
@pytest.mark.parametrize(
    "versions",
    [
        pytest.param(["--constraint", "constraints.txt"], id="pinned"),
        pytest.param(["--resolution", "lowest-direct", "--editable"], id="lowest"),
        pytest.param(["--upgrade"], id="newest"),
    ],
)
def test_the_allowed_versions_work(versions, backbone_file, train, tmp_path):
    extras = ".[cpu,export,tensorflow,serve,ray]"
    python = environment(tmp_path / "env", sys.executable, *versions, extras)
    imports = "import offramp.ray_data, offramp_export.backbones.keras_source"
    subprocess.run([python, "-c", imports], check=True)
    check_it_works(python, backbone_file, train, tmp_path / "model")


@pytest.mark.slow
def test_the_containers_install_and_command_serve(model, held_out_paths, tmp_path):
    """As far as that goes without building it: from the files that it is given, and no others."""
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    recipe = (ROOT / "Containerfile").read_text().replace("/source", str(tmp_path))
    python = environment(
        tmp_path / "env", sys.executable, *shlex.split(re.search("--constraint.*", recipe)[0])
    )
    _, command, _, *_ = json.loads(re.search(r"ENTRYPOINT (.*)", recipe)[1])
    arguments = [
        python.with_name("offramp"),
        command,
        model.folder,
        "--port",
        "0",
        "--audit",
        "0.05",
    ]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(line for line in server.stderr if "Serving" in line).rpartition(":")[2]
            client = http.client.HTTPConnection("127.0.0.1", int(port), timeout=60)
            client.request("POST", "/predict", held_out_paths[0].read_bytes())
            assert (
                json.load(client.getresponse())["label"] == model.predict(held_out_paths[0]).label
            )
        finally:
            server.terminate()
