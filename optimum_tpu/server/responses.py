"""Writes replies: whole ones with TGI's headers, streams of server-sent events, and errors."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi.responses import Response, StreamingResponse

from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Exchange, StreamedExchange
from optimum_tpu.server.inflight import Generation
from optimum_tpu.server.service import Service
from optimum_tpu.text.model import Model

# All ASCII, because some clients take U+2028 and its like for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: ApiError, path: str) -> Response:
    headers = {"www-authenticate": "Bearer"} if error.status == 401 else None
    return json_response(error.body(path), error.status, headers)


async def whole(service: Service, prepare: Callable[[Model], Exchange]) -> Response:
    exchange, generation = await service.start(prepare)
    headers = _headers(service.model, exchange)
    outputs = await generation.outputs()
    timings = generation.timings
    headers |= {
        "x-compute-time": f"{timings.total:.6f}",
        "x-total-time": str(round(timings.total * 1000)),
        "x-validation-time": str(round(timings.validation * 1000)),
        "x-queue-time": str(round(timings.queue * 1000)),
        "x-inference-time": str(round(timings.inference * 1000)),
        "x-time-per-token": str(round(timings.per_token * 1000)),
        "x-prompt-tokens": str(sum(generation.prompt_tokens)),
        "x-generated-tokens": str(sum(generation.generated_tokens)),
    }
    return await service.work(lambda: json_response(exchange.reply(outputs), headers=headers))


async def streamed(service: Service, prepare: Callable[[Model], StreamedExchange], path: str) -> Response:
    exchange, generation = await service.start(prepare)
    headers = _headers(service.model, exchange) | {"x-accel-buffering": "no", "cache-control": "no-cache"}
    return StreamingResponse(_events(exchange, generation, path), headers=headers, media_type="text/event-stream")


async def _events(exchange: StreamedExchange, generation: Generation, path: str) -> AsyncIterator[str]:
    try:
        async for pieces in generation.stream():
            if text := "".join(_event(event) for piece in pieces for event in exchange.events(piece)):
                yield text
    except ApiError as error:
        yield _event(error.body(path))


def _event(data: dict[str, Any] | str) -> str:
    return f"data: {data if isinstance(data, str) else _encode(data)}\n\n"


def _headers(model: Model, exchange: Exchange) -> dict[str, str]:
    runtime = model.loaded.blueprint.runtime
    kind = "-".join([str(runtime.devices), *runtime.device_kind.lower().split()])
    return {"x-compute-type": kind, "x-compute-characters": str(exchange.characters)}
