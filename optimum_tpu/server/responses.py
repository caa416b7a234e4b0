"""Writes replies: whole ones with TGI's headers, streams of server-sent events, and errors."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import Response, StreamingResponse

from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Exchange, StreamedExchange
from optimum_tpu.server.inflight import InflightRequest
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.service import Service
from optimum_tpu.text.schemas import Json

# All ASCII, because some clients take U+2028 and its like for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = {"x-accel-buffering": "no", "cache-control": "no-cache"}


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
    return json_response(error.body(path), error.status, headers)


async def whole_response(service: Service, prepare: Callable[[ServedModel], Exchange]) -> Response:
    """Runs a request to its end, and returns its reply."""
    exchange, inflight = await service.start(prepare)
    headers = _compute_headers(service.model, exchange)
    outputs = await inflight.outputs()
    headers |= _usage_headers(inflight)
    return await service.run_in_worker(lambda: json_response(exchange.reply(outputs), headers=headers))


async def streamed_response(
    service: Service, prepare: Callable[[ServedModel], StreamedExchange], path: str
) -> Response:
    """Starts a request, and returns the stream of its events."""
    exchange, inflight = await service.start(prepare)
    headers = _compute_headers(service.model, exchange) | _STREAM_HEADERS
    return StreamingResponse(_event_stream(exchange, inflight, path), headers=headers, media_type="text/event-stream")


async def _event_stream(exchange: StreamedExchange, inflight: InflightRequest, path: str) -> AsyncIterator[str]:
    """Yields all the events that are ready as one text, so that they take one write."""
    try:
        async for pieces in inflight.stream():
            text = "".join(_format_event(event) for piece in pieces for event in exchange.events(piece))
            if text:
                yield text
    except ApiError as error:
        yield _format_event(error.body(path))


def _format_event(event: Json | str) -> str:
    data = event if isinstance(event, str) else _encode(event)
    return f"data: {data}\n\n"


def _compute_headers(model: ServedModel, exchange: Exchange) -> dict[str, str]:
    runtime = model.loaded.runtime
    device_kind = "-".join(runtime.device_kind.lower().split())
    return {
        "x-compute-type": f"{runtime.devices}-{device_kind}",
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
