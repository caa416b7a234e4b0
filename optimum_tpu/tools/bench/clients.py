"""Clients of TGI's or OpenAI's protocol that note when a reply's bytes arrive, and read them only after the run."""

import http.client
import json
import pickle
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from optimum_tpu.errors import InvalidInputError, OptimumTPUError

PROTOCOLS = ("openai", "tgi")
_WORDS = "the a sea old man day and was of in sun war for to his her one two by on".split()  # of one token each
_SILENCE_SECONDS = 600
_MAX_QUOTED_BYTES = 400


class ServerError(OptimumTPUError):
    """The server cannot be reached, or failed a request. A run with failures has no meaningful figures."""


@dataclass(frozen=True)
class Load:
    """The requests to put to a server.

    Each client sends its next request when the last has ended. A reply may end before its limit.
    """

    clients: int = 16
    requests: int = 64
    prompt_words: int = 32
    new_tokens: int = 64
    seed: int = 0
    streamed: bool = True
    sampling: dict[str, Any] = field(default_factory=dict)  # as both protocols name it; without any, greedy

    def prompts(self) -> list[str]:
        choose = random.Random(self.seed).choices
        return [" ".join(choose(_WORDS, k=self.prompt_words)) for _ in range(self.requests)]


@dataclass(frozen=True)
class Trace:
    """The course of one request, by `time.monotonic`, which all processes share."""

    sent: float
    arrivals: list[float]  # of the events that carry text
    ended: float
    tokens: int


@dataclass(frozen=True)
class _Recording:
    sent: float
    parts: list[tuple[float, bytes]]  # of the reply's body, each with when it arrived
    generated_tokens: str | None  # by TGI's header


class Client:
    """Sends requests to one server, each on a connection of its own."""

    def __init__(self, url: str, protocol: str, load: Load, key: str | None) -> None:
        self.load = load
        self._url = urlsplit(url)
        self._protocol = protocol
        if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.username:
            raise InvalidInputError("the URL must look like http://127.0.0.1:3000")
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        if protocol == "openai":  # other servers check the model's name
            with self._explained(), self._open("/v1/models") as response:
                self._model_name = json.load(response)["data"][0]["id"]

    def run(self, prompts: list[str], threads: int) -> list[Trace]:
        pool = ThreadPoolExecutor(threads)
        try:
            with self._explained():
                recordings = list(pool.map(self._record, prompts))
                return list(map(self._read_stream if self.load.streamed else self._read_whole, recordings))
        finally:
            pool.shutdown(cancel_futures=True)

    def _record(self, prompt: str) -> _Recording:
        sent = time.monotonic()
        with self._open(*self._request(prompt)) as response:
            parts = [(time.monotonic(), part) for part in iter(response.read1, b"")]
            return _Recording(sent, parts, response.getheader("x-generated-tokens"))

    def _read_whole(self, recording: _Recording) -> Trace:
        reply = json.loads(b"".join(part for _, part in recording.parts))
        tokens = reply["usage"]["completion_tokens"] if self._protocol == "openai" else recording.generated_tokens
        ended, _ = recording.parts[-1]
        return Trace(recording.sent, [], ended, int(tokens or 0))

    def _read_stream(self, recording: _Recording) -> Trace:
        arrivals = []
        reported_tokens = None
        ended = False
        for arrival, event in _events(recording):
            if event.get("error"):
                raise ServerError(f"the server failed a request: {event['error']}")
            if event.get("choices") or event.get("token"):
                arrivals.append(arrival)
                ended = ended or self._is_last(event)
            if event.get("usage"):  # an event may carry several tokens
                reported_tokens = event["usage"]["completion_tokens"]
        if not ended:
            raise ServerError("a stream ended before its last token")
        return Trace(recording.sent, arrivals, arrivals[-1], reported_tokens or len(arrivals))

    def _request(self, prompt: str) -> tuple[str, dict[str, Any]]:
        """Returns a request's path and body."""
        load = self.load
        if self._protocol == "tgi":
            body: dict[str, Any] = {
                "inputs": prompt,
                "parameters": {"max_new_tokens": load.new_tokens, **load.sampling},
            }
            return "/generate_stream" if load.streamed else "/generate", body
        body = {"model": self._model_name, "prompt": prompt, "max_tokens": load.new_tokens, "temperature": 0}
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if load.streamed else {}
        return "/v1/completions", body | load.sampling | streaming

    def _is_last(self, event: dict[str, Any]) -> bool:
        """Whether an event carries a reply's last token."""
        if self._protocol == "tgi":
            return event.get("generated_text") is not None
        return event["choices"][0]["finish_reason"] is not None

    @contextmanager
    def _open(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        """Yields the response to a POST of `body`, or to a GET."""
        url = self._url
        connection_type = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        target = url.path.rstrip("/").removesuffix("/v1") + path
        with closing(connection_type(url.netloc, timeout=_SILENCE_SECONDS)) as connection:
            if body is None:
                connection.request("GET", target, headers=self._headers)
            else:
                connection.request("POST", target, json.dumps(body).encode(), self._headers)
            response = connection.getresponse()
            if response.status != 200:
                answer = response.read(_MAX_QUOTED_BYTES).decode(errors="replace")
                raise ServerError(f"the server answered {path} with {response.status}: {answer}")
            yield response

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
            message = f"cannot use {self._url.netloc} as a server of the {self._protocol} protocol: {error}"
            raise ServerError(message) from None


def _events(recording: _Recording) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yields the JSON of each server-sent event, with when its end arrived."""
    rest = b""
    for arrival, part in recording.parts:
        *lines, rest = (rest + part).split(b"\n")
        for line in lines:
            name, _, data = line.partition(b":")
            if name == b"data" and data.strip() != b"[DONE]":
                yield arrival, json.loads(data)


def work() -> None:
    """Runs a process of clients: it says that it is ready, takes its share on stdin, and answers on stdout."""
    _send("ready")
    client, prompts, threads = pickle.load(sys.stdin.buffer)
    try:
        _send(client.run(prompts, threads))
    except ServerError as error:
        _send(error)


def _send(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()
