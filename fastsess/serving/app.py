"""The ASGI application of one worker, which serves one model."""

import asyncio
import functools
import hmac
import logging
import time
from collections.abc import Mapping

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from fastsess.errors import InputError
from fastsess.inference.fitted_model import FittedModel
from fastsess.serving.config import ServerConfig
from fastsess.serving.metrics import Metrics
from fastsess.serving.openapi import build_openapi_document
from fastsess.serving.request_batching import QueueFullError, RequestBatcher
from fastsess.serving.schemas import (
    ErrorResponse,
    HealthResponse,
    RankingBody,
    RankingResponse,
    RecommendBody,
    SimilarBody,
)

BODY_TIMEOUT_SECONDS = 10
MAX_ERROR_LENGTH = 1000  # characters; a message may quote the request
logger = logging.getLogger("fastsess.serving")


def create_app(model: FittedModel, config: ServerConfig, metrics: Metrics, generation: int) -> ASGIApp:
    batcher = RequestBatcher(model, config.limits.max_queue_length, metrics)

    async def handle_ranking(path: str, decoder: msgspec.json.Decoder, request: Request) -> Response:
        start_time = time.perf_counter()
        try:
            _check_api_key(request, config.api_key)
            body = _decode_body(decoder, await _read_body(request, config.limits.max_body_bytes))
            body.apply_limits(config.limits)
            result = RankingResponse.from_result(await batcher.submit(body))
            response = _build_response(result)
            metrics.add("sessions", len(result.fallback))
            metrics.add("fallback_sessions", sum(result.fallback))
        except Exception as error:
            response = await _handle_error(request, error)
        metrics.record_request(path, response.status_code, time.perf_counter() - start_time)
        return response

    async def get_health(_request: Request) -> Response:
        return _build_response(HealthResponse("ok", model.name, len(model.catalogue), generation))

    async def get_metrics(request: Request) -> Response:
        _check_api_key(request, config.api_key)
        return PlainTextResponse(metrics.render(), media_type="text/plain; version=0.0.4")

    async def get_openapi(_request: Request) -> Response:
        return _build_response(document)

    document = build_openapi_document(config)
    ranking_handlers = {
        path: functools.partial(handle_ranking, path, msgspec.json.Decoder(body_type))
        for path, body_type in (("/recommend", RecommendBody), ("/similar", SimilarBody))
    }
    routes = [Route(path, handler, methods=["POST"]) for path, handler in ranking_handlers.items()]
    routes += [Route("/health", get_health), Route("/metrics", get_metrics), Route("/openapi.json", get_openapi)]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _handle_error})
    app.router.redirect_slashes = False  # the redirect's target would come from the Host header

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """`handle_ranking` handles its own errors, so it skips the middleware and the router."""
        handler = ranking_handlers.get(scope["path"]) if scope.get("method") == "POST" else None
        responder = app if handler is None else await handler(Request(scope, receive))
        await responder(scope, receive, send)

    return dispatch


def _check_api_key(request: Request, api_key: str | None) -> None:
    if api_key is not None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not (hmac.compare_digest(token.encode(), api_key.encode()) and scheme.lower() == "bearer"):
            raise HTTPException(401, "send the API key as Authorization: Bearer KEY", {"www-authenticate": "Bearer"})


async def _read_body(request: Request, max_body_bytes: int) -> bytearray:
    body, size = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            while size <= max_body_bytes:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise HTTPException(400, "the client disconnected before the end of the body")
                body += message.get("body", b"")
                size = len(body)  # a chunked body declares no length
                if size <= max_body_bytes and not message.get("more_body"):
                    return body
    except TimeoutError:
        detail = f"the body did not arrive within {BODY_TIMEOUT_SECONDS} s"
        raise HTTPException(408, detail, {"connection": "close"}) from None
    raise HTTPException(413, f"the body exceeds the limit max_body_bytes={max_body_bytes}")


def _decode_body(decoder: msgspec.json.Decoder, content: bytearray) -> RankingBody:
    try:
        return decoder.decode(content)
    except msgspec.ValidationError as error:
        raise HTTPException(422, str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None


async def _handle_error(_request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, InputError):
        status, message = 422, str(error)
    elif isinstance(error, QueueFullError):
        status, message, headers = 503, str(error), {"retry-after": "1"}
    else:
        logger.error("a request failed: %r", error, exc_info=error)
        status, message = 500, "internal error; see the server's log"
    return _build_response(ErrorResponse(message[:MAX_ERROR_LENGTH]), status, headers)


def _build_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
