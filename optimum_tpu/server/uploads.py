"""Reads request bodies, within limits on their size, their time and their number."""

import asyncio

from starlette.requests import Request

from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.settings import Settings


class Uploads:
    """The bodies that one process is waiting for.

    When there are too many, the oldest is refused. To refuse the newest would let stalled ones lock everybody out.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._deadlines: dict[asyncio.Timeout, None] = {}  # oldest first

    async def read(self, request: Request) -> bytes:
        """Returns the request's whole body."""
        length = int(request.headers.get("content-length", 0))
        self._check_size(length)
        if not length and "transfer-encoding" not in request.headers:
            return await self._read_chunks(request)
        self._make_room()
        seconds = self._settings.client_timeout
        deadline = asyncio.timeout(seconds)
        self._deadlines[deadline] = None
        try:
            async with deadline:
                return await self._read_chunks(request)
        except TimeoutError:
            if deadline in self._deadlines:
                raise ApiError(
                    "request_timeout", f"the body must arrive within {seconds} s (--client-timeout)"
                ) from None
            raise ApiError("overloaded", "Model is overloaded: too many bodies are still arriving") from None
        finally:
            self._deadlines.pop(deadline, None)

    async def _read_chunks(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                self._check_size(len(body))
            return bytes(body)
        finally:
            body.clear()  # an error's traceback would keep it until the next garbage collection

    def _check_size(self, size: int) -> None:
        limit = self._settings.payload_limit
        if size > limit:
            raise ApiError("payload_too_large", f"the body can have at most {limit} bytes (--payload-limit)")

    def _make_room(self) -> None:
        if len(self._deadlines) >= self._settings.max_concurrent_requests:
            oldest = next(iter(self._deadlines))
            del self._deadlines[oldest]
            if not oldest.expired():
                oldest.reschedule(asyncio.get_running_loop().time())
