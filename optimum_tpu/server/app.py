"""Puts the application together: the routes, the gate before them, and errors in each protocol's shape."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from optimum_tpu import __version__
from optimum_tpu.server import routes
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.middleware import Gate
from optimum_tpu.server.responses import error_response
from optimum_tpu.server.service import Service

# pydantic puts the branches of a union in an error's path, among the fields.
_BRANCH = re.compile(r"(constrained-)?str|\w+\[.*|function-.*|\w+Body|NamedTool|\[key\]")


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watchdog = asyncio.create_task(service.watch())
        yield
        watchdog.cancel()

    settings = service.settings
    app = FastAPI(title="optimum-tpu", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.service = service
    public = ["/", "/health", "/ping", "/metrics"]
    if settings.predict_route:
        app.add_api_route(settings.predict_route, routes.vertex, methods=["POST"], include_in_schema=False)
    if settings.health_route:
        app.add_api_route(settings.health_route, routes.health, include_in_schema=False)
        public.append(settings.health_route)
    app.include_router(routes.router)
    for kind in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, settings=settings, public=public)
    if origins := settings.cors_allow_origin:  # outside the gate: a browser's preflight carries no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error_response(error, path)
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        kind = "not_found" if error.status_code == 404 else "method_not_allowed"
        response = error_response(ApiError(kind, f"{error.detail}: /docs lists the routes"), path)
        response.headers.update(error.headers or {})
        return response
    if not path.endswith("tokenize"):  # it never reached the service, which counts the others
        request.app.state.service.metrics.requests.inc()
        request.app.state.service.count_failure("validation")
    return error_response(_explain(error.errors() if isinstance(error, RequestValidationError) else []), path)


def _explain(faults: Any) -> ApiError:
    if not faults or faults[0]["type"] == "json_invalid" or isinstance(faults[0].get("input"), bytes):
        return ApiError("validation", "the body must be JSON, sent with `Content-Type: application/json`")
    # Each branch of a union has a fault of its own. The branch that got furthest is the one that was meant.
    fault = max(faults, key=lambda fault: (len(path := _path(fault)), [x for x in path if isinstance(x, int)]))
    field = ".".join(str(step)[:64] for step in _path(fault)) or "body"
    reason = "no such parameter" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
    return ApiError("validation", f"`{field}`: {reason}", field)


def _path(fault: Any) -> list[str | int]:
    return [step for step in fault["loc"][1:] if not _BRANCH.fullmatch(str(step))]
