"""Costly and invalid requests, for the benchmark's own server on loopback. Each is sent over and over."""

import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from typing import Any

_PAUSE_SECONDS = 0.1  # between two rounds
_STALL_SECONDS = 2.0  # for which a client neither reads nor writes, before it leaves
_SILENCE_SECONDS = 600
_HEADERS = {"content-type": "application/json"}
_PROSE = "the old man and the sea "
_SAMPLED = {"prompt": "the sea", "temperature": 1.0, "ignore_eos": True}
_ECHO = _SAMPLED | {"prompt": [*range(200)] * 5, "echo": True, "logprobs": 20, "max_tokens": 1}


@dataclass(frozen=True)
class Disturbance:
    send: Callable[[int, str, bytes], None]  # to a port and a path
    path: str
    body: Callable[[], Any]

    def encoded_body(self) -> bytes:
        return json.dumps(self.body(), separators=(",", ":")).encode()


def _connect(port: int) -> closing[HTTPConnection]:
    return closing(HTTPConnection("127.0.0.1", port, timeout=_SILENCE_SECONDS))


def _ask(port: int, path: str, body: bytes, statuses: tuple[int, ...] = (200,)) -> None:
    """Reads the whole reply, which must have one of the statuses."""
    with _connect(port) as connection:
        connection.request("POST", path, body, _HEADERS)
        response = connection.getresponse()
        reply = response.read()
    if response.status not in statuses:
        sys.exit(f"the server answered {path} with {response.status}: {reply[:200]!r}")


def _leave(port: int, path: str, body: bytes, clients: int, seconds: float) -> None:
    """Sends the request from several clients, which read nothing and hang up after some time."""
    with ExitStack() as stack:
        for _ in range(clients):
            stack.enter_context(_connect(port)).request("POST", path, body, _HEADERS)
        time.sleep(seconds)


def _stall_uploads(port: int, path: str, body: bytes, clients: int) -> None:
    with ExitStack() as stack:
        for _ in range(clients):
            with suppress(ConnectionError):  # the server need not wait for so many
                connection = stack.enter_context(_connect(port))
                connection.request("POST", path, body[:-1], _HEADERS | {"content-length": str(len(body))})
        time.sleep(_STALL_SECONDS)


def _prose(characters: int) -> str:
    return _PROSE * (characters // len(_PROSE))


_be_refused = partial(_ask, statuses=(400, 422))
DISTURBANCES = {
    "a stream of 50 choices with logprobs that is not read": Disturbance(
        partial(_leave, clients=1, seconds=_STALL_SECONDS),
        "/v1/completions",
        lambda: _SAMPLED | {"n": 50, "logprobs": 20, "max_tokens": 1000, "stream": True},
    ),
    "990,000 invalid tool calls": Disturbance(
        _be_refused,
        "/v1/chat/completions",
        lambda: {"messages": [{"role": "assistant", "tool_calls": [0] * 990_000}]},
    ),
    "200,000 unknown keys": Disturbance(
        _be_refused, "/generate", lambda: {"inputs": "a"} | {f"{key:x}": 0 for key in range(200_000)}
    ),
    "128 choices": Disturbance(_ask, "/v1/completions", lambda: _SAMPLED | {"n": 128, "max_tokens": 64}),
    "four prompts of 1 MB whose clients leave": Disturbance(
        partial(_leave, clients=4, seconds=0.05), "/generate", lambda: {"inputs": _prose(1_000_000)}
    ),
    "2 MB to tokenize": Disturbance(
        partial(_ask, statuses=(200, 422)), "/tokenize", lambda: {"inputs": _prose(1_990_000)}
    ),
    "300 uploads that stall": Disturbance(
        partial(_stall_uploads, clients=300), "/generate", lambda: {"inputs": _prose(1_990_000)}
    ),
    "24 echoes of 1,000 tokens with logprobs": Disturbance(_be_refused, "/v1/completions", lambda: _ECHO | {"n": 24}),
    "12 such echoes, which are allowed": Disturbance(_ask, "/v1/completions", lambda: _ECHO | {"n": 12}),
}


def disturb(name: str, port: str) -> None:
    """Sends a disturbance over and over, until stdin is closed. It says on stdout when it begins."""
    disturbance = DISTURBANCES[name]
    body = disturbance.encoded_body()
    waiting_for_the_end = threading.Thread(target=sys.stdin.read, daemon=True)
    waiting_for_the_end.start()
    print(flush=True)
    while waiting_for_the_end.is_alive():
        disturbance.send(int(port), disturbance.path, body)
        time.sleep(_PAUSE_SECONDS)
