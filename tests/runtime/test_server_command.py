"""`offramp serve` as a process, and the examples in its manual."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs/serving.md"


@pytest.fixture
def server(model_folder):
    command = [sys.executable, "-m", "offramp", "serve", model_folder, "--port", "0"]
    with subprocess.Popen(
        [*command, "--device", "cpu"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = process.stderr.readline()
            listening = re.fullmatch(r"Serving model at http://127\.0\.0\.1:(\d+)\n", line)
            assert listening, line
            yield process, int(listening[1])
        finally:
            process.kill()


def test_the_documented_examples(server, model, held_out_paths, tmp_path):
    shutil.copy(held_out_paths[0], tmp_path / "cell.png")
    manual = DOCS.read_text().replace(":8000", f":{server[1]}")
    examples = dict(re.findall(r"```(sh|python)\n(.*?)```", manual, re.DOTALL))

    def run(*command):
        local = os.environ | {"no_proxy": "127.0.0.1"}
        return subprocess.check_output(command, cwd=tmp_path, env=local, text=True, timeout=60)

    raw, form = (json.loads(run("sh", "-c", line)) for line in examples["sh"].splitlines())
    assert raw == model.predict(held_out_paths[0]).as_dict()
    assert form == model.predict(held_out_paths[0], top_k=2).as_dict()
    label, probability = run(sys.executable, "-c", examples["python"]).split()
    assert (label, float(probability)) == (raw["label"], pytest.approx(raw["probability"]))


def test_sigterm_finishes_what_was_accepted(server, model, held_out_paths):
    process, port = server
    file = held_out_paths[0].read_bytes()
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(file)}\r\n"
    with (
        socket.create_connection(("127.0.0.1", port), 60) as upload,
        upload.makefile("rb") as reply,
    ):
        upload.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert reply.readline().startswith(b"HTTP/1.1 100")  # the server has begun to read
        process.terminate()
        with pytest.raises(ConnectionError):
            for _ in range(1200):
                socket.create_connection(("127.0.0.1", port)).close()
                time.sleep(0.05)
        upload.sendall(file)
        answer = reply.read().rpartition(b"\r\n\r\n")[2]
    assert json.loads(answer) == model.predict(file).as_dict()
    assert (process.wait(60), process.stderr.read()) == (0, "")


def test_a_busy_port_is_explained(cli, model_folder):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        status, output, messages = cli("serve", model_folder, "--port", busy.getsockname()[1])
    assert (status, output) == (1, "")
    assert "already in use" in messages and "--port" in messages


@pytest.mark.parametrize("option", [("--host", ""), ("--name", "a/b"), ("--max-queue", "0")])
def test_wrong_options_are_refused(cli, option):
    status, _, messages = cli("serve", "no-such-model", *option)
    assert status == 2 and option[0] in messages
