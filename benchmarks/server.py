"""Load for `offramp serve`, and a soak test: no request is lost or mixed up, and memory holds.

The clients share the server's cores, so they are bare sockets on one event loop. They send
requests that were built beforehand, and the answers are parsed after the clock has stopped.
"""

import asyncio
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import uvloop

import offramp
from offramp.data.datasets import read_dataset

HOST = "127.0.0.1"
MEMORY_SAMPLES = 20
ANSWER_SECONDS = 120  # after which a request counts as lost
PROBABILITY_TOLERANCE = 1e-3  # kernels round differently at different batch sizes


class Server(NamedTuple):
    port: int
    process: int

    def resident_mb(self) -> float:
        status = Path(f"/proc/{self.process}/status").read_text()
        return round(int(status.split("VmRSS:")[1].split()[0]) / 1024, 1)


class Load(NamedTuple):
    sent: int
    answers: dict[int, bytes]  # the bodies of successful responses, by the request's number
    seconds: float
    memory_mb: dict[int, float]  # by the number of requests sent


@contextmanager
def serving(model: str, options: Sequence[str]) -> Iterator[Server]:
    command = [sys.executable, "-m", "offramp", "serve", model, "--host", HOST, "--port", "0"]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if listening := re.search(r"http://.*:(\d+)$", line):
                    break
                sys.stderr.write(line)
            else:
                raise click.ClickException(f"The server for {model} did not start.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr]).start()
            yield Server(int(listening[1]), process.pid)
        finally:
            process.kill()


def http_request(file: bytes) -> bytes:
    head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(file)}\r\n\r\n"
    return head.encode() + file


async def apply_load(
    server: Server, requests: Sequence[bytes], count: int, clients: int, seconds: float
) -> Load:
    """Cycle through `requests` until `count` are sent or `seconds` pass, then await the answers."""
    answers: dict[int, bytes] = {}
    memory: dict[int, float] = {}
    sent, start = 0, time.perf_counter()

    async def client() -> None:
        nonlocal sent
        reader, writer = await asyncio.open_connection(HOST, server.port)
        with closing(writer), suppress(OSError, EOFError):  # its request then has no answer
            while sent < count and time.perf_counter() - start < seconds:
                number, sent = sent, sent + 1
                if sent % max(1, count // MEMORY_SAMPLES) == 0:
                    memory[sent] = server.resident_mb()
                writer.write(requests[number % len(requests)])
                head = await reader.readuntil(b"\r\n\r\n")
                length = int(head.split(b"content-length:")[1].split(b"\r")[0])
                body = await reader.readexactly(length)
                if head.startswith(b"HTTP/1.1 200"):
                    answers[number] = body

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds + ANSWER_SECONDS):
            await asyncio.gather(*(client() for _ in range(clients)))
    return Load(sent, answers, time.perf_counter() - start, memory)


def requests_a_second(
    server: Server, requests: Sequence[bytes], clients: int, seconds: float
) -> float:
    uvloop.run(apply_load(server, requests, len(requests), clients, seconds))  # warm-up
    load = uvloop.run(apply_load(server, requests, sys.maxsize, clients, seconds))
    if len(load.answers) != load.sent:
        raise click.ClickException(f"The server answered {len(load.answers)} of {load.sent}.")
    return load.sent / load.seconds


def check_soak(load: Load, expected: Sequence[offramp.Prediction]) -> dict[str, Any]:
    wrong = sum(
        not _agrees(json.loads(body), expected[number % len(expected)])
        for number, body in load.answers.items()
    )
    return {
        "sent": load.sent,
        "lost": load.sent - len(load.answers),
        "mixed_up": wrong,
        "seconds": round(load.seconds, 1),
        "resident_mb_by_requests": load.memory_mb,
    }


def _agrees(answer: dict[str, Any], expected: offramp.Prediction) -> bool:
    same = (answer["label"], answer["exit"]) == (expected.label, expected.exit)
    return same and abs(answer["probability"] - expected.probability) <= PROBABILITY_TOLERANCE


@click.command(context_settings={"show_default": True})
@click.option("--model", required=True)
@click.option("--data", required=True, help="Labelled images that it was not fitted on.")
@click.option("--images", type=click.IntRange(min=1), default=1000, help="To sample from them.")
@click.option("--clients", type=click.IntRange(1, 256), default=64)
@click.option("--requests", "count", type=click.IntRange(min=1), default=20_000, help="To soak.")
@click.option("--soak-seconds", default=1200.0, help="The longest that the soak sends for.")
@click.option("--device", default="auto")
def main(
    model: str,
    data: str,
    images: int,
    clients: int,
    count: int,
    soak_seconds: float,
    device: str,
) -> None:
    """Print the results as JSON. Fail unless the whole soak was sent and came back right."""
    paths = read_dataset(data, "evaluate").paths
    # Shuffled, since a round that is cut short would otherwise see only the first classes.
    files = [
        paths[row].read_bytes() for row in np.random.default_rng(0).permutation(len(paths))[:images]
    ]
    expected = list(map(offramp.load(model, device).predict, files))
    requests = list(map(http_request, files))
    options = ["--device", device]
    with serving(model, options) as ours:
        load = uvloop.run(apply_load(ours, requests, count, clients, soak_seconds))
    soak = check_soak(load, expected)
    print(json.dumps({"images": len(files), "clients": clients, "soak": soak}, indent=2))
    sys.exit(int(soak["sent"] < count or soak["lost"] > 0 or soak["mixed_up"] > 0))


if __name__ == "__main__":
    main()
