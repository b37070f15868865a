"""Drop connections that hold on to the server while it has no work of theirs in hand.

uvicorn waits for ever on one that never finishes its headers, or never reads its last reply.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from offramp.server.limits import Limits


class Connection(HttpToolsProtocol):
    """A request finds it as `request.state.connection`."""

    def __init__(self, seconds: float, app_state: dict[str, Any], **settings: Any) -> None:
        super().__init__(app_state={**app_state, "connection": self}, **settings)
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._is_in_use = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """For a block that keeps its own watch on the client."""
        self._stop_timer()
        self._is_in_use = True
        try:
            yield
        finally:
            self._is_in_use = False
            self._start_timer()

    def drop(self) -> None:
        self.transport.abort()  # `close` would wait until all that was written is read

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        if not self._is_in_use:  # or it is a request that was sent ahead, and waits its turn
            self._start_timer()
        super().on_headers_complete()

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(self._seconds, self.drop)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()


def create_server(app: ASGIApp, limits: Limits) -> uvicorn.Server:
    protocol: Any = partial(Connection, limits.silence_seconds)
    quiet: dict[str, Any] = {"log_config": None, "log_level": "warning", "access_log": False}
    return uvicorn.Server(uvicorn.Config(app, http=protocol, lifespan="on", ws="none", **quiet))
