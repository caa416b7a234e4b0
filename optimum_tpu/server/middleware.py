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
from optimum_tpu.server.settings import Settings


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, public: Collection[str]) -> None:
        """`public` has the paths that anybody may GET."""
        self._app, self._settings, self._public = app, settings, public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_key(request)
            body = await self._read(request)
        except ApiError as error:
            return await error_response(error, scope["path"])(scope, receive, send)
        except ClientDisconnect:
            return

        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, messages.get, send))
        hang_up = asyncio.ensure_future(receive())  # after the body, nothing else can come
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    def _check_key(self, request: Request) -> None:
        key = self._settings.api_key
        if not key or (request.method in ("GET", "HEAD") and request.scope["path"] in self._public):
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), key.encode()):
            raise ApiError("unauthorized", "send the server's key in the header `Authorization: Bearer KEY`")

    async def _read(self, request: Request) -> bytes:
        limit = self._settings.payload_limit
        too_large = ApiError("payload_too_large", f"the body can have at most {limit} bytes (--payload-limit)")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return bytes(body)
