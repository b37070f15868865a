"""What keeps the server's memory bounded, whatever its clients send or fail to read."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

_BODIES_HELD = 8  # of the largest size; smaller ones share the same room
_PROGRESS_BYTES, _STALLED_SECONDS = 2**16, 1  # a slower transfer must give way when room is short
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 * 2**20  # of one request, as sent and once decompressed
    queue: int = 256  # images accepted and not yet answered
    pixels: int = 80_000_000  # of one image, and of all that are being decoded at once
    transfer_seconds: float = 60  # for a body to arrive, or a reply to be read
    silence_seconds: float = 10  # in which a transfer must move, or a connection send its headers

    @property
    def held_bytes(self) -> int:
        return _BODIES_HELD * self.body_bytes


def full() -> HTTPException:
    return HTTPException(503, "The server is full. Try again.", {"Retry-After": "1"})


class Room:
    """The bytes that bodies and replies may hold together. For the event loop only."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.used = limits, 0
        self.transfers: set[Transfer] = set()

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        claim = Claim(self)
        try:
            yield claim
        finally:
            claim.release()

    async def clear(self, size: int, claim: Claim) -> None:
        """Make room by ending stalled transfers, waiting a moment for them to show as such."""
        deadline = time.monotonic() + 2 * _STALLED_SECONDS
        while self.used + size > self.limits.held_bytes:
            others = [x for x in self.transfers if x.claim is not claim and x.claim.held]
            if not others or time.monotonic() > deadline:
                raise full()
            self.end_a_stalled_transfer()
            await asyncio.sleep(_POLL_SECONDS)

    def end_a_stalled_transfer(self) -> None:
        if stalled := [x for x in self.transfers if x.is_stalled and x.claim.held]:
            max(stalled, key=lambda transfer: transfer.claim.held).end()


class Claim:
    """One request's part of the room."""

    def __init__(self, room: Room) -> None:
        self._room, self.held = room, 0

    async def take(self, size: int) -> None:
        await self._room.clear(size, self)
        self.take_now(size)

    def take_now(self, size: int) -> None:
        """For bytes that are in memory already, and so cannot wait."""
        if self._room.used + size > self._room.limits.held_bytes:
            self._room.end_a_stalled_transfer()
            raise full()
        self._room.used += size
        self.held += size

    def release(self) -> None:
        self._room.used -= self.held
        self.held = 0

    @asynccontextmanager
    async def transfer(self) -> AsyncIterator[Transfer]:
        """For a block that waits on the client. It raises TimeoutError if that is too slow."""
        async with asyncio.timeout(None) as timeout:
            transfer = Transfer(self, timeout, self._room.limits)
            self._room.transfers.add(transfer)
            try:
                yield transfer
            finally:
                self._room.transfers.remove(transfer)


class Transfer:
    def __init__(self, claim: Claim, timeout: asyncio.Timeout, limits: Limits) -> None:
        self.claim, self._timeout, self._silence = claim, timeout, limits.silence_seconds
        self._clock = asyncio.get_running_loop().time
        self._deadline = self._clock() + limits.transfer_seconds
        self._progressed, self._bytes_since = self._clock(), 0
        self.moved(0)

    @property
    def is_stalled(self) -> bool:
        return self._clock() - self._progressed > _STALLED_SECONDS

    def moved(self, size: int) -> None:
        self._bytes_since += size
        if self._bytes_since >= _PROGRESS_BYTES:
            self._progressed, self._bytes_since = self._clock(), 0
        if not self._timeout.expired():
            self._timeout.reschedule(min(self._deadline, self._clock() + self._silence))

    def end(self) -> None:
        self._deadline = self._clock()
        self.moved(0)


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
