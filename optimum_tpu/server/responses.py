"""Writes replies: whole ones with TGI's headers, streams of server-sent events, and errors."""

from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from optimum_tpu.server.encoding import encode, encode_gradually
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Exchange, StreamedExchange, TypedEventExchange
from optimum_tpu.server.inflight import InflightRequest
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.service import Service
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece

# Those of `_compute_headers` and `_usage_headers`, which a browser shows to a page only if they are listed.
EXPOSED_HEADERS = (
    "x-compute-type x-compute-characters x-compute-time x-prompt-tokens x-generated-tokens "
    "x-total-time x-validation-time x-queue-time x-inference-time x-time-per-token"
).split()
_STREAM_HEADERS = {"x-accel-buffering": "no", "cache-control": "no-cache"}


class _EventStream(StreamingResponse):
    """Server-sent events. The middleware notices a hang-up, for which Starlette would start two more tasks."""

    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode_gradually(content), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    status = error.status(path)
    headers = {"www-authenticate": "Bearer"} if status == 401 else None
    return json_response(error.body(path), status, headers)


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
    texts = _event_texts(
        service,
        inflight,
        write_piece=lambda piece: _plain_events(exchange.events(piece)),
        write_error=lambda error: _plain_events([encode(error.body(path))]),
    )
    return _stream_response(service, exchange, texts)


async def typed_event_response(service: Service, prepare: Callable[[ServedModel], TypedEventExchange]) -> Response:
    """Starts a request, and returns the stream of its events, each under the name of its type."""
    exchange, inflight = await service.start(prepare)
    texts = _event_texts(
        service,
        inflight,
        write_piece=lambda piece: _typed_events(exchange.events(piece)),
        write_error=lambda error: _typed_events(exchange.failure(error)),
    )
    return _stream_response(service, exchange, texts)


def _stream_response(service: Service, exchange: Exchange, texts: AsyncIterator[str]) -> Response:
    headers = _compute_headers(service.usable_model(), exchange) | _STREAM_HEADERS
    return _EventStream(texts, headers=headers)


async def _event_texts(
    service: Service,
    inflight: InflightRequest,
    write_piece: Callable[[Piece], str],
    write_error: Callable[[ApiError], str],
) -> AsyncIterator[str]:
    """Yields all the events that are ready as one text, so that they take one write."""
    try:
        async for pieces in inflight.stream():
            texts = map(write_piece, pieces)
            has_prompt_logprobs = any(piece.prompt for piece in pieces)  # too many to write on the event loop
            text = await service.run_in_worker("".join, texts) if has_prompt_logprobs else "".join(texts)
            if text:
                yield text
    except ApiError as error:
        yield write_error(error)


def _plain_events(events: list[str]) -> str:
    return "".join([f"data: {event}\n\n" for event in events])


def _typed_events(events: list[Json]) -> str:
    return "".join([f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events])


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
