"""`offramp serve`."""

import ipaddress
import logging
import os
import signal
import socket
from pathlib import Path
from typing import Any

import click

from offramp.errors import OfframpError, UsageError
from offramp.help import EVERYDAY, command, heading
from offramp.model import load
from offramp.options import device_options, model_argument
from offramp.server.app import create_app
from offramp.server.connections import create_server
from offramp.server.limits import Limits

logger = logging.getLogger(__name__)

_POSITIVE = click.IntRange(min=1)


@command("serve", "offramp serve model", "offramp serve model --port 9000 --audit 0.05")
@model_argument
@heading(EVERYDAY)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    metavar="N",
    help="The port to listen on. 0 takes a free one.",
)
@click.option(
    "--name", metavar="NAME", help="The model's name in /v2 URLs.  [default: its folder's name]"
)
@click.option(
    "--audit",
    type=click.FloatRange(0, 1),
    default=0,
    metavar="SHARE",
    help="Check this share of the images for drift while idle, and report it at /metrics.",
)
@heading("Limits on requests")
@click.option(
    "--max-body-mb",
    type=_POSITIVE,
    default=Limits.body_bytes // 2**20,
    metavar="N",
    help="The largest request, in MiB, before and after decompression.",
)
@click.option(
    "--max-queue",
    type=_POSITIVE,
    default=Limits.queue,
    metavar="N",
    help="The most images that may wait for an answer.",
)
@click.option(
    "--max-megapixels",
    type=_POSITIVE,
    default=Limits.pixels // 10**6,
    metavar="N",
    help="The largest image. It also limits the total that is being decoded at once.",
)
@device_options()
def serve_command(
    model: str,
    host: str,
    port: int,
    name: str | None,
    max_body_mb: int,
    max_queue: int,
    max_megapixels: int,
    audit: float,
    **device: Any,
) -> None:
    """Serve the model in the folder MODEL over HTTP.

    POST an image file to /predict, or use the Open Inference Protocol under /v2. Prometheus metrics
    are at /metrics. The server has no authentication or TLS.
    """
    if not host:  # an unset shell variable, which a socket would take for every interface
        raise UsageError("--host is empty. Give an address, such as 127.0.0.1.")
    if name is not None and (not name or "/" in name):
        raise UsageError("--name is one part of a URL, so it cannot be empty or hold a slash.")
    opened = load(model, **device)
    name = name or Path(os.path.normpath(opened.folder)).name
    limits = Limits(max_body_mb * 2**20, max_queue, max_megapixels * 10**6)
    server = create_server(create_app(opened, name, limits, audit), limits)
    with _listen(host, port) as listener:
        # Having drained, uvicorn raises the signal again, and the default handler would kill us.
        signal.signal(signal.SIGTERM, server.handle_exit)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            logger.warning("Other machines can reach this server, which has no authentication.")
        shown = f"[{address}]" if ":" in address else address
        logger.info("Serving %s at http://%s:%d", name, shown, port)
        server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OfframpError(f"Cannot listen: {error.strerror}. Change --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
