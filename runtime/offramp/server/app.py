"""The routes."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from offramp.errors import ImageError, ImageTooLarge, UsageError
from offramp.model import Model
from offramp.predictions import Prediction
from offramp.server import protocol
from offramp.server.batching import Batcher, Upload
from offramp.server.limits import Claim, Limits, Room, full
from offramp.server.metrics import AuditCollector, Metrics
from offramp.server.sampling import Sampler
from offramp.server.transfers import PIECE_BYTES, read_body, send_reply

logger = logging.getLogger(__name__)

_QUICKLY_PARSED_BYTES = 2**18
_LONGEST_ERROR = 1000  # it may quote the request

Respond = Callable[[Request, bytes], Awaitable[Response]]


def create_app(model: Model, name: str, limits: Limits, audited: float = 0) -> Starlette:
    service = _Service(model, name, limits, Sampler(model, audited) if audited else None)
    routes = [
        Route("/predict", _Classifying(service, service.predict), methods=["POST"]),
        Route("/metrics", service.metrics),
        Route("/v2", service.server_metadata),
        Route("/v2/", service.server_metadata),
        Route("/v2/health/live", service.health),
        Route("/v2/health/ready", service.health),
    ]
    for prefix in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{prefix}/infer", _Classifying(service, service.infer), methods=["POST"]),
            Route(f"{prefix}/ready", service.model_ready),
            Route(f"{prefix}/config", service.model_config),
            Route(prefix, service.model_metadata),
        ]
    return Starlette(
        routes=routes,
        lifespan=service.lifespan,
        exception_handlers={HTTPException: lambda _, error: _error_response(error)},
    )


@dataclass
class _Classifying:
    """An endpoint that also sends its reply, so that the reply stays within the limits."""

    service: _Service
    respond: Respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.service.handle(Request(scope, receive), send, self.respond)


class _Service:
    def __init__(self, model: Model, name: str, limits: Limits, sampler: Sampler | None) -> None:
        self._model, self._name, self._limits = model, name, limits
        self._room, self._queued = Room(limits), 0
        self._parser = ThreadPoolExecutor(1, "offramp-parse")
        self._metrics = Metrics(model.stages)
        self._metrics.queued.set_function(lambda: self._queued)
        self._batcher = Batcher(model, limits.pixels, self._metrics.batch_size.observe, sampler)
        if sampler:
            self._metrics.registry.register(AuditCollector(sampler))

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self._batcher, self._parser:
            yield

    async def health(self, _: Request) -> Response:
        running = self._batcher.running
        return JSONResponse({"live": running, "ready": running}, 200 if running else 503)

    async def server_metadata(self, _: Request) -> Response:
        about = {"name": "offramp", "version": version("offramp")}
        return JSONResponse({**about, "extensions": ["binary_tensor_data", "model_configuration"]})

    async def model_metadata(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse(protocol.model_metadata(self._name))

    async def model_config(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse(protocol.model_config(self._name))

    async def model_ready(self, request: Request) -> Response:
        self._check_model(request)
        running = self._batcher.running
        return JSONResponse({"name": self._name, "ready": running}, 200 if running else 503)

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"Content-Type": content_type})

    async def handle(self, request: Request, send: Send, respond: Respond) -> None:
        connection = request.state.connection
        with connection.in_use(), self._room.claim() as claim:
            response = await self._response(request, respond, claim)
            self._metrics.requests.labels(response.status_code).inc()
            try:
                await send_reply(response, send, claim)
            except TimeoutError:
                connection.drop()
                await asyncio.sleep(0.01)  # uvicorn learns of it, and expects no more of the reply

    async def _response(self, request: Request, respond: Respond, claim: Claim) -> Response:
        """The claim holds the body until then, and the reply after."""
        start = time.perf_counter()
        try:
            self._check_model(request)
            response = await respond(request, await read_body(request, self._limits, claim))
            claim.release()
            if len(response.body) > PIECE_BYTES:  # a smaller one goes straight to the socket
                claim.take_now(len(response.body))
        except Exception as error:
            claim.release()
            return _error_response(error)
        self._metrics.request_seconds.observe(time.perf_counter() - start)
        return response

    async def predict(self, request: Request, body: bytes) -> Response:
        top_k = request.query_params.get("top_k", "0")
        if not re.fullmatch("[0-9]{1,9}", top_k):
            raise UsageError("top_k must be a count, such as 5.")
        if request.headers.get("content-type", "").startswith("multipart/form-data"):
            body = await _file_in_form(request, body)
        (prediction,) = await self._classify([body], int(top_k))
        return JSONResponse(prediction.as_dict())

    async def infer(self, request: Request, body: bytes) -> Response:
        json_length = request.headers.get(protocol.JSON_LENGTH_HEADER)
        parse = partial(protocol.parse_request, body, json_length, self._limits.queue)
        if len(body) > _QUICKLY_PARSED_BYTES:
            inference = await asyncio.wrap_future(self._parser.submit(parse))
        else:
            inference = parse()
        predictions = await self._classify(inference.images, inference.top_k)
        json, binary = protocol.build_response(self._name, inference, predictions)
        if not binary:
            return Response(json, media_type="application/json")
        headers = {protocol.JSON_LENGTH_HEADER: str(len(json))}
        return Response(json + binary, headers=headers, media_type="application/octet-stream")

    async def _classify(self, images: Sequence[Upload], top_k: int) -> list[Prediction]:
        if self._queued + len(images) > self._limits.queue:
            raise full()
        self._queued += len(images)
        try:
            # Even after a failure, the request keeps its room until its other images are through.
            outcomes = await asyncio.gather(
                *(self._classify_one(image, top_k) for image in images), return_exceptions=True
            )
        finally:
            self._queued -= len(images)
        predictions = []
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, ImageError) and len(images) > 1:
                raise type(outcome)(f"image[{index}]: {outcome}")
            if isinstance(outcome, BaseException):
                raise outcome
            predictions.append(outcome)
        return predictions

    async def _classify_one(self, image: Upload, top_k: int) -> Prediction:
        start = time.perf_counter()
        answer = await asyncio.wrap_future(self._batcher.submit(image))
        self._metrics.count_answer(answer.stage, time.perf_counter() - start)
        self._metrics.rejected.inc(answer.rejected)
        return self._model.describe(answer, top_k)

    def _check_model(self, request: Request) -> None:
        served = {"name": self._name, "version": protocol.MODEL_VERSION}
        if not request.path_params.items() <= served.items():
            raise HTTPException(
                404, "The only model is {name!r}, version {version}.".format(**served)
            )


async def _file_in_form(request: Request, body: bytes) -> bytes:
    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, replay).form(max_files=1) as form:
            for _, field in form.multi_items():
                if isinstance(field, UploadFile):
                    return await field.read()
    except ValueError as error:  # the parser's own, which older Starlettes let through
        raise UsageError(f"The body is not valid multipart data: {error}") from None
    raise UsageError("The form holds no file. With curl, write -F image=@FILE.")


def _error_response(error: Exception) -> Response:
    response: Response
    if isinstance(error, HTTPException):
        response = JSONResponse({"error": error.detail}, error.status_code, error.headers)
    elif isinstance(error, UsageError | ImageError):
        status = 413 if isinstance(error, ImageTooLarge) else 400
        response = JSONResponse({"error": str(error)[:_LONGEST_ERROR]}, status)
    elif isinstance(error, ClientDisconnect):
        response = Response(status_code=499)  # nginx's convention; only the metrics see it
    else:
        logger.error("A request failed.", exc_info=error)
        response = JSONResponse({"error": "The request failed. See the server's log."}, 500)
    # Its frames hold the body, in a cycle that would outlive the request until the next collection.
    error.__traceback__ = error.__context__ = None
    return response
