"""Puts the application together: the routes, the middleware before them, and errors in each protocol's shape."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from optimum_tpu import __version__
from optimum_tpu.server import routes
from optimum_tpu.server.bodies import BodyRoute
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.middleware import GuardMiddleware
from optimum_tpu.server.refusals import handle_error
from optimum_tpu.server.responses import EXPOSED_HEADERS
from optimum_tpu.server.service import Service

_PUBLIC_PATHS = ("/", "/health", "/ping", "/metrics")


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watchdog = asyncio.create_task(service.watchdog())
        yield
        watchdog.cancel()

    settings = service.settings
    app = FastAPI(title="optimum-tpu", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.service = service
    app.router.route_class = BodyRoute
    public_paths = list(_PUBLIC_PATHS)
    if settings.predict_route:
        app.add_api_route(settings.predict_route, routes.vertex, methods=["POST"], include_in_schema=False)
    if settings.health_route:
        app.add_api_route(settings.health_route, routes.health, methods=["GET", "HEAD"], include_in_schema=False)
        public_paths.append(settings.health_route)
    app.include_router(routes.router)
    for error_type in (ApiError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, handle_error)
    app.add_middleware(GuardMiddleware, settings=settings, public_paths=public_paths)
    if origins := settings.cors_allow_origin:  # outside the guard: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            expose_headers=EXPOSED_HEADERS,
        )
    return app
