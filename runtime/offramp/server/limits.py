"""What keeps the server's memory bounded, whatever its clients send."""

import asyncio
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

_BODIES_HELD = 8  # of the largest size; smaller ones share the same room
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

Take = Callable[[int], None]


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 * 2**20  # of one request, as sent and once decompressed
    queue: int = 256  # images accepted and not yet answered
    pixels: int = 80_000_000  # of one image, and of all that are being decoded at once
    upload_seconds: float = 60

    @property
    def held_bytes(self) -> int:
        return _BODIES_HELD * self.body_bytes


class Capacity:
    """Room that requests share, and are refused when it is full. For the event loop only."""

    def __init__(self, total: int) -> None:
        self._total = total
        self.used = 0

    @contextmanager
    def claim(self) -> Iterator[Take]:
        """Give a function that takes room. All that it took is returned when the block ends."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            if self.used + amount > self._total:
                raise HTTPException(503, "The server is full. Try again.", {"Retry-After": "1"})
            self.used += amount
            taken += amount

        try:
            yield take
        finally:
            self.used -= taken


class PixelBudget:
    """Room that decoding threads share, and wait for when it is full."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._turn = threading.Lock()  # so that small images cannot keep passing a large one
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        if pixels > self._total:
            raise HTTPException(
                413,
                f"An image has {pixels:,} pixels, over the limit of {self._total:,}. "
                "Shrink it, or raise --max-megapixels.",
            )
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify()


async def read_body(request: Request, limits: Limits, take: Take) -> bytes:
    """The decompressed body. Room is taken as it arrives, so a declared length reserves none."""
    _check_size(int(request.headers.get("content-length", 0)), limits)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate, or be left out.")
    inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
    parts, sent, size = [], 0, 0
    try:
        async with asyncio.timeout(limits.upload_seconds):
            async for chunk in request.stream():
                part = (
                    inflater.decompress(chunk, limits.body_bytes - size + 1) if inflater else chunk
                )
                sent, size = sent + len(chunk), size + len(part)
                _check_size(max(sent, size), limits)
                if inflater and inflater.unused_data:
                    raise zlib.error("data follows the end of the stream")
                take(len(part))
                parts.append(part)
        if inflater and not inflater.eof:
            raise zlib.error("the stream ends early")
    except zlib.error as error:
        raise HTTPException(400, f"The body is not valid {encoding}: {error}.") from None
    except TimeoutError:
        message = f"The body did not arrive within {limits.upload_seconds:g} seconds."
        raise HTTPException(408, message, {"Connection": "close"}) from None
    return b"".join(parts)


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise HTTPException(
            413,
            f"The body is over the limit of {limits.body_bytes:,} bytes. "
            "Send less at a time, or raise --max-body-mb.",
        )
