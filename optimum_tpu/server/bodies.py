"""Turns a request's bytes into its route's body. FastAPI would do that on the event loop, however long it took."""

import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.parsing import parse_json
from optimum_tpu.server.service import service_of
from optimum_tpu.server.settings import Settings

_JSON_TYPE = re.compile(r"application/([^;]*\+)?json\s*(;.*)?", re.IGNORECASE)
_COUNTING_ROUTES = ("/tokenize", "/chat_tokenize", "/count_tokens")
_SMALL_BYTES = 4096  # such a body is parsed in about the time that it would take to hand it to a thread


class BodyRoute(APIRoute):
    """A route that parses all but a small body on a worker. An endpoint with a `body` takes that and `request` only."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        parameters = get_type_hints(self.endpoint, include_extras=True)
        if "body" not in parameters:
            return super().get_route_handler()
        adapter = TypeAdapter(parameters["body"])

        async def handle(request: Request) -> Response:
            return await self.endpoint(body=await _body_of(request, adapter), request=request)

        return handle


def asks_for_generation(request: Request) -> bool:
    """Whether the metrics count this request with a body. Those that only tokenize are left out."""
    return not request.scope["path"].endswith(_COUNTING_ROUTES)


async def _body_of(request: Request, adapter: TypeAdapter) -> Any:
    service = service_of(request)
    if not _JSON_TYPE.fullmatch(request.headers.get("content-type", "")):
        raise RequestValidationError([])
    content = await request.body()
    parse = partial(_parse, content, adapter, service.settings)
    if len(content) <= _SMALL_BYTES:
        return parse()
    service.admit_body(len(content), asks_for_generation(request))
    return await service.run_in_worker(parse)


def _parse(content: bytes, adapter: TypeAdapter, settings: Settings) -> Any:
    """Returns the body, or raises its faults as FastAPI does. There are none to list if it is not JSON.

    A validator finds the settings as its context.
    """
    faults: list[Any] = []
    try:
        return adapter.validate_python(
            parse_json(content.decode("utf-8-sig"), settings.payload_limit), context=settings
        )
    except ValidationError as error:
        faults = error.errors(include_url=False, include_context=False, include_input=False)
    except InvalidInputError as error:
        faults = [{"type": "too_long", "loc": (), "msg": str(error)}]
    except ValueError:
        pass
    # Raised out here, so that no traceback keeps what was parsed alive until the next garbage collection.
    raise RequestValidationError([{**fault, "loc": ("body", *fault["loc"])} for fault in faults])
