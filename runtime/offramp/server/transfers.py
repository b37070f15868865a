"""Read a body and send a reply, piece by piece, within the room that they share."""

import asyncio
import zlib
from collections.abc import Iterator

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from offramp.server.limits import Claim, Limits

PIECE_BYTES = 2**16
_INFLATED_BYTES = 2**18  # at a time, after which other requests have a turn
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(request: Request, limits: Limits, claim: Claim) -> bytes:
    """The decompressed body. Room is taken as it arrives, so a declared length reserves none."""
    _check_size(int(request.headers.get("content-length", 0)), limits)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise HTTPException(415, "Content-Encoding must be gzip or deflate, or be left out.")
    inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)

    def pieces(chunk: bytes) -> Iterator[bytes]:
        if not inflater:
            yield chunk
            return
        while piece := inflater.decompress(chunk, _INFLATED_BYTES):
            yield piece
            chunk = inflater.unconsumed_tail
        if inflater.unused_data:
            raise zlib.error("data follows the end of the stream")

    parts, sent = [], 0
    try:
        async with claim.transfer() as transfer:
            async for chunk in request.stream():
                sent += len(chunk)
                _check_size(sent, limits)
                for piece in pieces(chunk):
                    _check_size(claim.held + len(piece), limits)
                    await claim.take(len(piece))
                    parts.append(piece)
                    transfer.moved(len(piece))
                    if inflater:
                        await asyncio.sleep(0)
        if inflater and not inflater.eof:
            raise zlib.error("the stream ends early")
    except zlib.error as error:
        raise HTTPException(400, f"The body is not valid {encoding}: {error}.") from None
    except TimeoutError:
        raise HTTPException(408, "The body arrived too slowly.", {"Connection": "close"}) from None
    return b"".join(parts)


async def send_reply(response: Response, send: Send, claim: Claim) -> None:
    """A piece goes out only when the last has been read. It raises TimeoutError if one is not."""
    body, head = response.body, {"status": response.status_code, "headers": response.raw_headers}
    async with claim.transfer() as transfer:
        await send({"type": "http.response.start", **head})
        for start in range(0, len(body) or 1, PIECE_BYTES):
            piece, has_more = body[start : start + PIECE_BYTES], start + PIECE_BYTES < len(body)
            await send({"type": "http.response.body", "body": piece, "more_body": has_more})
            transfer.moved(len(piece))


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise HTTPException(
            413,
            f"The body is over the limit of {limits.body_bytes:,} bytes. "
            "Send less at a time, or raise --max-body-mb.",
        )
