"""Writes replies: whole ones with TGI's headers, streams of server-sent events, and errors."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from optimum_tpu.server.encoding import encode
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Exchange, StreamedExchange
from optimum_tpu.server.inflight import InflightRequest
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.service import Service

_STREAM_HEADERS = {"x-accel-buffering": "no", "cache-control": "no-cache"}


class _EventStream(StreamingResponse):
    """Leaves it to the middleware to notice a hang-up. Starlette would start two more tasks for that."""

    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(content), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
    return json_response(error.body(path), error.status, headers)


async def whole_response(service: Service, prepare: Callable[[ServedModel], Exchange]) -> Response:
    """Runs a request to its end, and returns its reply."""
    exchange, inflight = await service.start(prepare)
    headers = _compute_headers(service.usable_model(), exchange)
    outputs = await inflight.outputs()
    headers |= _usage_headers(inflight)
    return await service.run_in_worker(lambda: json_response(exchange.reply(outputs), headers=headers))


async def streamed_response(
    service: Service, prepare: Callable[[ServedModel], StreamedExchange], path: str
) -> Response:
    """Starts a request, and returns the stream of its events."""
    exchange, inflight = await service.start(prepare)
    headers = _compute_headers(service.usable_model(), exchange) | _STREAM_HEADERS
    return _EventStream(_event_stream(exchange, inflight, path), headers=headers)


async def _event_stream(exchange: StreamedExchange, inflight: InflightRequest, path: str) -> AsyncIterator[str]:
    """Yields all the events that are ready as one text, so that they take one write."""
    try:
        async for pieces in inflight.stream():
            if text := "".join([f"data: {event}\n\n" for piece in pieces for event in exchange.events(piece)]):
                yield text
    except ApiError as error:
        yield f"data: {encode(error.body(path))}\n\n"


def _compute_headers(model: ServedModel, exchange: Exchange) -> dict[str, str]:
    device_kind = "-".join(model.info.device_kind.lower().split())
    return {
        "x-compute-type": f"{model.info.devices}-{device_kind}",
        "x-compute-characters": str(exchange.prompt_characters),
    }


def _usage_headers(inflight: InflightRequest) -> dict[str, str]:
    timings = inflight.timings
    return {
        "x-compute-time": f"{timings.total:.6f}",
        "x-total-time": _milliseconds(timings.total),
        "x-validation-time": _milliseconds(timings.validation),
        "x-queue-time": _milliseconds(timings.queue),
        "x-inference-time": _milliseconds(timings.inference),
        "x-time-per-token": _milliseconds(timings.per_token),
        "x-prompt-tokens": str(inflight.prompt_tokens),
        "x-generated-tokens": str(inflight.generated_tokens),
    }


def _milliseconds(seconds: float) -> str:
    return str(round(seconds * 1000))
