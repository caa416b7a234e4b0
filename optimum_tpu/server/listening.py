"""The server's sockets, and the HTTP server on them."""

import asyncio
import gc
import socket
import sys
from functools import partial
from typing import Any

import uvicorn

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.server.app import create_app
from optimum_tpu.server.connections import Connection
from optimum_tpu.server.service import Service
from optimum_tpu.server.settings import Settings

_KEEP_ALIVE_SECONDS = 620  # longer than Google's load balancers keep a connection, or they would send on a closed one
_PENDING_CONNECTIONS = 2048
_LAST_WORDS_SECONDS = 1  # after the grace period, for the errors to be sent
# The engine gives up the interpreter lock for each launch, and the event loop for each read and write. By default a
# busy thread would keep it for 5 ms each time.
_SWITCH_SECONDS = 0.0005


def listen(settings: Settings, count: int = 1) -> list[socket.socket]:
    """Returns sockets on one port. Linux shares the connections out among them."""
    sole = _listen(settings.hostname, settings.port, shared=False)  # this fails even if the port's holder would share
    if count == 1:
        return [sole]
    with sole:
        _, port, *_ = sole.getsockname()
    return [_listen(settings.hostname, port, shared=True) for _ in range(count)]


def _listen(host: str, port: int, shared: bool) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=_PENDING_CONNECTIONS,
            reuse_port=shared,
            dualstack_ipv6=host == "::",
        )
    except (OSError, OverflowError, ValueError) as error:
        raise InvalidInputError(f"cannot listen on {host}:{port} ({error}): see --hostname, --port") from None
    # Connections inherit this. asyncio sets it only on sockets of its own making, and without it tokens are delayed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, settings: Settings) -> str:
    host = f"[{settings.hostname}]" if listener.family == socket.AF_INET6 else settings.hostname
    _, port, *_ = listener.getsockname()
    return f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """Ends the requests that outlast the grace period with an error, before uvicorn cuts them off."""

    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        grace = self._service.settings.graceful_termination_timeout
        asyncio.get_running_loop().call_later(grace, self._service.give_up)
        await super().shutdown(sockets)


def http_server(service: Service) -> uvicorn.Server:
    settings = service.settings
    connection: Any = partial(Connection, client_timeout=settings.client_timeout)
    config = uvicorn.Config(
        create_app(service),
        http=connection,
        log_config=None,
        access_log=False,  # a URL can hold a key
        server_header=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.graceful_termination_timeout + _LAST_WORDS_SECONDS,
    )
    return _Server(config, service)


def tune_interpreter() -> None:
    """Sets a process up for serving, once the model is loaded."""
    # What exists now is hidden from the collector, or all streams would pause while it walks the frameworks' objects.
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
