"""Stands before the routes: checks the key, bounds the body, and cancels the work of a client that hangs up.

It is plain ASGI, because Starlette's `BaseHTTPMiddleware` hides a hang-up from the routes behind it.
"""

import asyncio
import secrets
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.responses import error_response
from optimum_tpu.server.service import shutdown_error
from optimum_tpu.server.settings import Settings
from optimum_tpu.server.uploads import Uploads

_STALLED_UPLOADS = ("request_timeout", "overloaded")  # the rest of such a body is not worth waiting for


class GuardMiddleware:
    """Guards every route, except that anybody may GET one of `public_paths`."""

    def __init__(self, app: ASGIApp, settings: Settings, public_paths: Collection[str]) -> None:
        self._app = app
        self._settings = settings
        self._public_paths = public_paths
        self._uploads = Uploads(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        has_replied = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_replied
            has_replied = True
            await send(message)

        try:
            await self._guard(scope, receive, send_and_note)
        except asyncio.CancelledError:  # by uvicorn as it shuts down, which would answer with a bare 500
            if not has_replied:
                await error_response(shutdown_error(), scope["path"])(scope, receive, send)

    async def _guard(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_key(request)
            body = await self._uploads.read(request)
        except ApiError as error:
            response = error_response(error, scope["path"])
            if error.kind in _STALLED_UPLOADS:
                response.headers["connection"] = "close"
            await response(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._run_until_disconnect(scope, body, receive, send)

    def _check_key(self, request: Request) -> None:
        key = self._settings.api_key
        is_public = request.method in ("GET", "HEAD") and request.scope["path"] in self._public_paths
        if not key or is_public:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        if not any(secrets.compare_digest(given.encode("latin-1"), key.encode()) for given in offered):
            message = "send the server's key in the header `Authorization: Bearer KEY`, or in `x-api-key`"
            raise ApiError("unauthorized", message)

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Runs the route on the body that was read, and cancels it if the client hangs up first."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, messages.get, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()  # raises what the route raised
