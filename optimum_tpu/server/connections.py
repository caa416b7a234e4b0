"""Closes the connections of clients that stop reading or never ask, which uvicorn would keep for good."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

_DRAINING_SECONDS = 2  # in place of `--client-timeout`, once the server has been told to stop


class Connection(H11Protocol):
    """A connection that closes once its client has taken nothing of a waiting reply for `client_timeout` seconds."""

    def __init__(self, *arguments: Any, client_timeout: float, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._client_timeout = client_timeout
        self._reader_timer: asyncio.TimerHandle | None = None
        self._idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(high=0)  # so that `pause_writing` hears of every byte that has to wait
        self._watch_idleness()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._reader_timer, self._idle_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._watch_idleness()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reader_timer:
            self._reader_timer.cancel()

    def shutdown(self) -> None:
        self._client_timeout = min(self._client_timeout, _DRAINING_SECONDS)
        self._watch_reader()
        super().shutdown()

    def _watch_reader(self) -> None:
        if self._reader_timer:
            self._reader_timer.cancel()
        if unsent := self.transport.get_write_buffer_size():
            self._reader_timer = self.loop.call_later(self._client_timeout, self._check_reader, unsent)

    def _check_reader(self, unsent_before: int) -> None:
        if self.transport.get_write_buffer_size() < unsent_before:
            self._watch_reader()
        else:
            self.transport.abort()

    def _watch_idleness(self) -> None:
        """Times the wait for a request's headers. uvicorn's timer starts only after a reply, and any byte stops it."""
        has_request = self.cycle is not None and not self.cycle.response_complete
        if has_request and self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        elif not has_request and not self._idle_timer:
            self._idle_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
