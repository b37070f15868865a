"""The server as a process, under a cap on its memory and on the time that it takes."""

import base64
import gzip
import http.client
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

INFER, PATIENCE = "/v2/models/m/infer", 30
# Long class names make replies of 8 MiB, of which the room holds four.
PROGRAM = """
import functools, sys
from offramp import cli
from offramp.server import commands

def load(*arguments, load=commands.load, **options):
    model = load(*arguments, **options)
    model.classes = tuple(name * 2**21 for name in "abc")
    return model

commands.load = load
commands.Limits = functools.partial(commands.Limits, silence_seconds=3)
cli.main(["serve", *sys.argv[1:], "--name", "m", "--port", "0", "--device", "cpu"])
"""


class Server:
    def __init__(self, stack, *arguments):
        command = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
        self.process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        stack.callback(self.process.kill)
        self._stack, self._port = stack, int(self.process.stderr.readline().rpartition(b":")[2])

    def send(self, path, body=None, headers=()):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)
        connection.request("POST" if body else "GET", path, body, dict(headers))
        return self._stack.enter_context(closing(connection))

    @property
    def peak_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def test_unread_replies_stay_within_the_room_and_do_not_block_sigterm(model_folder, held_out_paths):
    data = [base64.b64encode(held_out_paths[0].read_bytes()).decode()]
    image = {"name": "image", "shape": [1], "datatype": "BYTES", "data": data}
    body = json.dumps({"inputs": [image], "parameters": {"top_k": 3}})
    with ExitStack() as stack:
        server = Server(stack, model_folder, "--max-body-mb", 4)
        assert server.send(INFER, body).getresponse().read()
        before = server.peak_mb
        for _ in range(40):
            server.send(INFER, body)
        time.sleep(1)
        assert server.peak_mb < before + 100  # all the replies would take 320
        server.process.terminate()
        assert (server.process.wait(PATIENCE), server.process.stderr.read()) == (0, b"")


def test_compressed_json_cannot_take_the_memory_or_hold_up_health(model_folder):
    def inference(shape=b"[1,1,1,3]", kind=b"UINT8", data=b"[1,2,3]", more=b""):
        image = b'{"name":"image","shape":%s,"datatype":"%s","data":%s}' % (shape, kind, data)
        return gzip.compress(b'{"inputs":[%s]%s}' % (image, more), 1)

    def many(item):
        return b"[" + (item + b",") * (31 * 2**20 // (len(item) + 1)) + item + b"]"

    bombs = [
        inference(data=many(b"[]")),
        inference(data=many(b"0")),
        inference(b"[1]", b"BYTES", many(b'"ab"')),
        inference(shape=many(b"300")),
        inference(more=b',"outputs":' + many(b'{"name":"x"}')),
    ]
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        server = Server(stack, model_folder)
        before = server.peak_mb
        for bomb in bombs:
            reply = pool.submit(server.send(INFER, bomb, {"Content-Encoding": "gzip"}).getresponse)
            assert server.send("/v2/health/live").getresponse().status == 200
            assert reply.result().status == 400
        assert server.peak_mb < before + 250
