"""The routes."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message

from offramp.errors import ImageError, UsageError
from offramp.model import Model
from offramp.predictions import Prediction
from offramp.server import protocol
from offramp.server.batching import Batcher, Upload
from offramp.server.limits import Capacity, Limits, read_body
from offramp.server.metrics import Metrics

logger = logging.getLogger(__name__)


def create_app(model: Model, name: str, limits: Limits) -> Starlette:
    service = _Service(model, name, limits)
    routes = [
        Route("/predict", service.predict, methods=["POST"]),
        Route("/metrics", service.metrics),
        Route("/v2", service.server_metadata),
        Route("/v2/", service.server_metadata),
        Route("/v2/health/live", service.health),
        Route("/v2/health/ready", service.health),
    ]
    for prefix in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{prefix}/infer", service.infer, methods=["POST"]),
            Route(f"{prefix}/ready", service.model_ready),
            Route(prefix, service.model_metadata),
        ]
    return Starlette(
        routes=routes,
        lifespan=service.lifespan,
        exception_handlers={HTTPException: lambda _, error: _error_response(error)},
    )


class _Service:
    def __init__(self, model: Model, name: str, limits: Limits) -> None:
        self._model, self._name, self._limits = model, name, limits
        self._bodies, self._queue = Capacity(limits.held_bytes), Capacity(limits.queue)
        self._metrics = Metrics(model.stages)
        self._metrics.queued.set_function(lambda: self._queue.used)
        self._batcher = Batcher(model, limits.pixels, self._metrics.batch_size.observe)

    @asynccontextmanager
    async def lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self._batcher:
            yield

    async def health(self, _: Request) -> Response:
        running = self._batcher.running
        return JSONResponse({"live": running, "ready": running}, 200 if running else 503)

    async def server_metadata(self, _: Request) -> Response:
        about = {"name": "offramp", "version": version("offramp")}
        return JSONResponse({**about, "extensions": ["binary_tensor_data"]})

    async def model_metadata(self, request: Request) -> Response:
        self._check_model(request)
        return JSONResponse(protocol.model_metadata(self._name))

    async def model_ready(self, request: Request) -> Response:
        self._check_model(request)
        running = self._batcher.running
        return JSONResponse({"name": self._name, "ready": running}, 200 if running else 503)

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"Content-Type": content_type})

    async def predict(self, request: Request) -> Response:
        return await self._handle(request, self._predict)

    async def infer(self, request: Request) -> Response:
        return await self._handle(request, self._infer)

    async def _handle(
        self, request: Request, respond: Callable[[Request, bytes], Awaitable[Response]]
    ) -> Response:
        """Read the body within the limits, respond to it, and count the outcome."""
        start = time.perf_counter()
        try:
            self._check_model(request)
            with self._bodies.claim() as take:
                response = await respond(request, await read_body(request, self._limits, take))
            self._metrics.request_seconds.observe(time.perf_counter() - start)
        except Exception as error:
            response = _error_response(error)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _predict(self, request: Request, body: bytes) -> Response:
        top_k = request.query_params.get("top_k", "0")
        if not re.fullmatch("[0-9]{1,9}", top_k):
            raise UsageError("top_k must be a count, such as 5.")
        if request.headers.get("content-type", "").startswith("multipart/form-data"):
            body = await _file_in_form(request, body)
        (prediction,) = await self._classify([body], int(top_k))
        return JSONResponse(prediction.as_dict())

    async def _infer(self, request: Request, body: bytes) -> Response:
        json_length = request.headers.get(protocol.JSON_LENGTH_HEADER)
        inference = protocol.parse_request(body, json_length, self._limits.queue)
        predictions = await self._classify(inference.images, inference.top_k)
        json, binary = protocol.build_response(self._name, inference, predictions)
        if not binary:
            return Response(json, media_type="application/json")
        headers = {protocol.JSON_LENGTH_HEADER: str(len(json))}
        return Response(json + binary, headers=headers, media_type="application/octet-stream")

    async def _classify(self, images: Sequence[Upload], top_k: int) -> list[Prediction]:
        with self._queue.claim() as take:
            take(len(images))
            # Even after a failure, the request keeps its room until its other images are through.
            outcomes = await asyncio.gather(
                *(self._classify_one(image, top_k) for image in images), return_exceptions=True
            )
        predictions = []
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, ImageError) and len(images) > 1:
                raise ImageError(f"image[{index}]: {outcome}")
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

    async with Request(request.scope, replay).form(max_files=1) as form:
        for _, field in form.multi_items():
            if isinstance(field, UploadFile):
                return await field.read()
    raise UsageError("The form holds no file. With curl, write -F image=@FILE.")


def _error_response(error: Exception) -> Response:
    response: Response
    if isinstance(error, HTTPException):
        response = JSONResponse({"error": error.detail}, error.status_code, error.headers)
    elif isinstance(error, UsageError | ImageError):
        response = JSONResponse({"error": str(error)}, 400)
    elif isinstance(error, ClientDisconnect):
        response = Response(status_code=499)  # nginx's convention; only the metrics see it
    else:
        logger.error("A request failed.", exc_info=error)
        response = JSONResponse({"error": "The request failed. See the server's log."}, 500)
    # Its frames hold the body, in a cycle that would outlive the request until the next collection.
    error.__traceback__ = error.__context__ = None
    return response
