import csv
import io
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace

import offramp
from offramp.format.stage_files import read_stage, write_stage

PROGRAM = [sys.executable, "-m", "offramp"]

WITHOUT_HEAVY_PACKAGES = """
import os, sys

class Absent:
    def find_spec(self, name, path, target=None):
        if name in sys.argv[1].split(","):
            raise ModuleNotFoundError(name=name)
        if name == "onnxruntime":
            print("telemetry off:", os.environ.get("ORT_DISABLE_TELEMETRY"), file=sys.stderr)

sys.meta_path.insert(0, Absent())
from offramp.cli import main
main(sys.argv[2:])
"""
HEAVY = "tensorflow,keras,onnx,sklearn,scipy,skl2onnx,matplotlib,jinja2,filelock,starlette"


def run_without(packages, *arguments, **environment):
    command = [sys.executable, "-c", WITHOUT_HEAVY_PACKAGES, packages, *map(str, arguments)]
    clean = {k: v for k, v in os.environ.items() if k not in ("ORT_DISABLE_TELEMETRY", "CI")}
    return subprocess.run(command, capture_output=True, text=True, env=clean | environment)


def test_json_rows_keep_their_order_around_bad_files(cli, model, held_out_paths, tmp_path):
    (tmp_path / "half.bmp").write_bytes(held_out_paths[0].read_bytes()[:9000])
    paths = [held_out_paths[50], tmp_path / "half.bmp", tmp_path / "absent.png", held_out_paths[3]]
    status, output, _ = cli("predict", model.folder, *paths, "--json")
    rows = [json.loads(line) for line in output.splitlines()]
    assert status == 1
    assert [row["path"] for row in rows] == list(map(str, paths))
    assert [set(row) for row in rows[1:3]] == [{"path", "error"}] * 2
    expected = model.predict(paths[3])
    assert rows[3] == {
        "path": str(paths[3]),
        "label": expected.label,
        "probability": pytest.approx(expected.probability, abs=1e-4),
        "exit": expected.exit,
    }


def test_top_k_in_every_format(cli, model, held_out_paths):
    arguments = ("predict", model.folder, held_out_paths[0], "--top-k", 2)
    labels = [label for label, _ in model.predict(held_out_paths[0], top_k=2).top_k]
    assert [each["label"] for each in json.loads(cli(*arguments, "--json")[1])["top_k"]] == labels
    (row,) = csv.DictReader(io.StringIO(cli(*arguments, "--csv")[1]))
    assert [row["label"], row["label_2"]] == labels
    assert cli(*arguments)[1].split("\t")[1:4:2] == labels


def test_labels_and_paths_stay_text(cli, model_copy, held_out_paths, tmp_path, monkeypatch):
    classes = ("=1+1", '@a,"b"\n', "\x1b[2J[red]")
    for path in model_copy.glob("stage_*.onnx"):
        graph, info = read_stage(path)
        write_stage(path, graph, replace(info, classes=classes))
    monkeypatch.chdir(tmp_path)
    name = os.fsdecode(b"+\x1b]0;\xff.bmp")
    shutil.copy(held_out_paths[0], name)
    arguments = ("predict", model_copy, name, "--top-k", 3)
    (row,) = csv.DictReader(io.StringIO(cli(*arguments, "--csv")[1]))
    assert row["path"] == "'+\\x1b]0;\\udcff.bmp"
    shown = {row["label"], row["label_2"], row["label_3"]}
    assert shown == {"'=1+1", '\'@a,"b"\\n', "\\x1b[2J[red]"}
    assert {each["label"] for each in json.loads(cli(*arguments, "--json")[1])["top_k"]} == {
        *classes
    }
    for output in (cli(*arguments)[1], cli("inspect", model_copy)[1]):
        assert "\x1b" not in output
        assert "\\x1b[2J[red]" in output


def test_inspect(cli, model):
    summary = json.loads(cli("inspect", model.folder, "--json")[1])
    assert (summary["classes"], summary["alpha"]) == (list(model.classes), 0.025)
    assert [stage["exit"] for stage in summary["stages"]] == ["stem@48", "down@48", "block3@96"]
    first, text = model.stages[0], cli("inspect", model.folder)[1]
    assert first.estimated_loss < summary["loss_bound"] == first.loss_bound <= 0.025
    assert f"{first.threshold:.3f}" in text
    assert f"Bound on the loss: {100 * first.loss_bound:.2f} points" in text
    assert "safety margin" in summary["advice"]
    assert summary["advice"] in text


def test_bench_counts_the_real_exits(cli, model, held_out, held_out_paths):
    result = json.loads(cli("bench", model.folder, "--data", held_out, "--json")[1])
    exits = [prediction.exit for prediction in model.predict_many(held_out_paths)]
    assert (result["images"], result["batch_size"]) == (120, 1)
    assert [stage["share"] for stage in result["stages"]] == [
        exits.count(i) / 120 for i in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["predict", "nowhere", "a.png"], 1, "not a folder"),
        (["predict", ".", "a.png"], 1, "stage_1.onnx is missing"),
        (["predict", "MODEL", "."], 1, "no images"),
        (["predict", "MODEL", "a.png", "--json", "--csv"], 2, "one of"),
        (["predict", "MODEL", "a.png", "--threads", "0"], 2, "--threads"),
        (["predict", "MODEL"], 2, "Missing argument"),
        (["evaluate", "MODEL", "--data", "nowhere"], 1, "nowhere"),
        (["calibrate", "nowhere"], 1, "not a folder"),
        (["frobnicate"], 2, "No such command"),
    ],
)
def test_a_mistake_takes_a_line_or_two(
    cli, model_folder, tmp_path, monkeypatch, arguments, status, says
):
    monkeypatch.chdir(tmp_path)
    code, output, messages = cli(*(model_folder if each == "MODEL" else each for each in arguments))
    assert (code, output) == (status, "")
    assert says in messages
    assert len(messages.splitlines()) <= 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["predict", "evaluate", "bench"])
def test_the_runtime_needs_no_heavy_package_and_reports_nothing(
    command, model_folder, held_out, tmp_path
):
    data = [held_out] if command == "predict" else ["--data", held_out]
    result = run_without(HEAVY, command, model_folder, *data, HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "telemetry off: 1" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("absent", "arguments", "extra"),
    [
        (HEAVY, ["export"], "export"),
        ("onnxruntime", ["predict", "MODEL", "a.png"], "cpu"),
        ("tensorflow,keras", ["exits", "--backbone", "keras:ResNet50"], "tensorflow"),
    ],
)
def test_a_missing_extra_says_how_to_install_it(model_folder, absent, arguments, extra):
    result = run_without(absent, *(model_folder if each == "MODEL" else each for each in arguments))
    assert result.returncode == 1
    assert f"pip install '.[{extra}]'" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("how", ["closed pipe", "Ctrl-C"])
def test_being_stopped_is_quiet(model_folder, held_out, how):
    command = [*PROGRAM, "predict", model_folder, *[held_out] * 100, "--device", "cpu"]

    def listen():  # a test runner in the background passes on an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=listen
    ) as process:
        assert process.stdout.readline()
        if how == "Ctrl-C":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert process.stderr.read().strip() == b""
        assert process.wait(timeout=60) == (130 if how == "Ctrl-C" else 1)


@pytest.mark.parametrize(("flags", "name"), [(["--csv"], "猫.bmp"), ([], "\\u732b.bmp")])
def test_a_console_may_lack_the_letters_of_a_name(model, held_out_paths, tmp_path, flags, name):
    (tmp_path / "猫.bmp").write_bytes(held_out_paths[0].read_bytes())
    command = [sys.executable, "-m", "offramp", "predict", model.folder, tmp_path, *flags]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert name in output.decode()


def test_predict_opens_no_larger_batch_than_it_has_images(
    cli, model_folder, held_out_paths, monkeypatch
):
    sizes, opener = [], offramp.model.OpenedOnDemand

    def noting(folder, contents, device):
        sizes.append(device.batch_size)
        return opener(folder, contents, device)

    monkeypatch.setattr(offramp.model, "OpenedOnDemand", noting)
    for count in (1, 20):
        pictures = held_out_paths[:count]
        assert cli("predict", model_folder, *pictures, "--batch-size=16", "--device=cpu")[0] == 0
    assert sizes == [1, 16]
