"""Loads a server of TGI's or OpenAI's protocol with streaming requests, and measures what HTTP costs the engine."""

import http.client
import json
import pickle
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np

from optimum_tpu.engine.request import Update
from optimum_tpu.engine.waiting import next_item
from optimum_tpu.errors import InvalidInputError, OptimumTPUError
from optimum_tpu.text.parameters import GenerationParameters
from optimum_tpu.tools.bench.results import Result

if TYPE_CHECKING:
    from optimum_tpu.loading.load import Loaded
    from optimum_tpu.text.model import TextModel
    from optimum_tpu.text.tokenizer import Tokenizer

PROTOCOLS = ("openai", "tgi")
_WORDS = "the a river city old king found light over and long road small house under night was of in went".split()
_SILENCE_SECONDS = 600
_MAX_QUOTED_BYTES = 400
_CLIENT = (
    "import pickle, sys; from optimum_tpu.tools.bench.http import load_server; "
    "pickle.dump(load_server(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)"
)


class ServerError(OptimumTPUError):
    """The server cannot be reached, or failed a request. A run with failures has no meaningful figures."""


@dataclass(frozen=True)
class Load:
    """Each client sends its next request when the last has ended. Decoding is greedy, and may end before the limit."""

    clients: int = 16
    requests: int = 64
    prompt_words: int = 32
    new_tokens: int = 64
    seed: int = 0

    def prompts(self) -> list[str]:
        choose = random.Random(self.seed).choices
        return [" ".join(choose(_WORDS, k=self.prompt_words)) for _ in range(self.requests)]


_DEFAULT_LOAD = Load()


@dataclass(frozen=True)
class _Trace:
    """The course of one streamed request, in seconds of `time.perf_counter`."""

    sent: float
    arrivals: list[float]  # of the events that carry text
    tokens: int


def load_server(url: str, protocol: str = "openai", load: Load = _DEFAULT_LOAD, key: str | None = None) -> list[Result]:
    """Measures throughput, and the times to the first token and between tokens: medians, with percentiles."""
    if protocol not in PROTOCOLS:
        raise InvalidInputError(f"the protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    client = _Client(url, protocol, key)
    started = time.perf_counter()
    pool = ThreadPoolExecutor(load.clients)
    try:
        traces = list(pool.map(lambda prompt: client.stream(prompt, load.new_tokens), load.prompts()))
    finally:
        pool.shutdown(cancel_futures=True)
    seconds = time.perf_counter() - started

    tokens = sum(trace.tokens for trace in traces)
    details = {"clients": load.clients, "requests": load.requests, "tokens": tokens, "seconds": seconds}
    first_token_seconds = [trace.arrivals[0] - trace.sent for trace in traces]
    gaps = [later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals)]
    results = [
        Result("HTTP throughput", tokens / seconds, "tokens/s", details=details),
        _percentiles("HTTP time to first token", first_token_seconds),
    ]
    if gaps:
        results.append(_percentiles("HTTP time between tokens", gaps))
    return results


def compare_with_engine(
    loaded: "Loaded", tokenizer: "Tokenizer", protocol: str = "openai", load: Load = _DEFAULT_LOAD, rounds: int = 3
) -> list[Result]:
    """Gives one engine the same requests by turns, directly and over loopback from a client in another process.

    Returns the median round over HTTP. Its throughput has the median direct round as its peer.
    """
    from optimum_tpu.server.launch import in_background  # only this function needs FastAPI
    from optimum_tpu.server.model import ServedModel
    from optimum_tpu.server.service import Service
    from optimum_tpu.server.settings import Settings

    settings = Settings(port=0, max_concurrent_requests=2 * load.clients)
    model = ServedModel("bench", loaded, tokenizer, settings)
    loaded.warm_up()
    _run_directly(model, load)  # so that every timed round finds the same prefixes in the cache
    service = Service(settings)
    service.open(model)
    report_step = model.engine.on_step
    served_rounds = []
    direct_rates = []
    with in_background(service) as url:
        for _ in range(rounds):
            model.engine.on_step = report_step
            served_rounds.append(_load_from_another_process(url, protocol, load))
            model.engine.on_step = None  # the server's metrics are part of what it costs
            direct_rates.append(_run_directly(model, load))

    served_rates = [throughput.value for throughput, *_ in served_rounds]
    median_round = served_rates.index(statistics.median_low(served_rates))
    throughput, *times = served_rounds[median_round]
    direct_rate = statistics.median_low(direct_rates)
    details = {**throughput.details, "share of in-process": throughput.value / direct_rate}
    return [replace(throughput, peers={"in-process": direct_rate}, details=details), *times]


def _run_directly(model: "TextModel", load: Load) -> float:
    """Returns the engine's tokens a second under the load. No text is made, and only an ending wakes this thread."""
    greedy = GenerationParameters(max_new_tokens=load.new_tokens, use_checkpoint_defaults=False)
    requests = [model.request(prompt, greedy) for prompt in load.prompts()]
    endings: SimpleQueue[Update] = SimpleQueue()
    tokens = 0

    def listen(update: Update) -> None:
        nonlocal tokens
        tokens += len(update.tokens)
        if update.finish:
            endings.put(update)

    started = time.perf_counter()
    model.engine.submit(requests[: load.clients], listen)
    waiting = iter(requests[load.clients :])
    for _ in requests:
        ending = next_item(endings)
        if ending.error:
            raise ending.error
        if request := next(waiting, None):
            model.engine.submit([request], listen)
    return tokens / (time.perf_counter() - started)


def _load_from_another_process(*arguments: Any) -> list[Result]:
    """Calls `load_server` in another process. In this one, the client would take the server's interpreter lock."""
    done = subprocess.run([sys.executable, "-c", _CLIENT], input=pickle.dumps(arguments), capture_output=True)
    if done.returncode:
        cause = done.stderr.strip()[-_MAX_QUOTED_BYTES:].decode(errors="replace")
        raise ServerError(f"the client failed: {cause}")
    return pickle.loads(done.stdout)


def _percentiles(name: str, seconds: list[float]) -> Result:
    details = {f"p{rank}": float(np.percentile(seconds, rank)) * 1000 for rank in (50, 90, 99)}
    return Result(name, details["p50"], "ms", details=details)


class _Client:
    """Sends streaming requests to one server, each on a connection of its own."""

    def __init__(self, url: str, protocol: str, key: str | None) -> None:
        self._url = urlsplit(url)
        self._protocol = protocol
        if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.username:
            raise InvalidInputError("the URL must look like http://127.0.0.1:3000")
        self._headers = {"content-type": "application/json"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        if protocol == "openai":  # other servers check the model's name
            with self._open("/v1/models") as response:
                self._model_name = json.load(response)["data"][0]["id"]

    def stream(self, prompt: str, new_tokens: int) -> _Trace:
        """Sends one request, and reads its stream to the end."""
        path, body = self._request(prompt, new_tokens)
        arrivals = []
        reported_tokens = None
        ended = False
        sent = time.perf_counter()
        with self._open(path, body) as response:
            for event in _events(response):
                if event.get("error"):
                    raise ServerError(f"the server failed a request: {event['error']}")
                if event.get("choices") or event.get("token"):
                    arrivals.append(time.perf_counter())
                    ended = ended or self._is_last(event)
                if event.get("usage"):  # an event may carry several tokens
                    reported_tokens = event["usage"]["completion_tokens"]
        if not ended:
            raise ServerError("a stream ended before its last token")
        return _Trace(sent, arrivals, reported_tokens or len(arrivals))

    def _request(self, prompt: str, new_tokens: int) -> tuple[str, dict[str, Any]]:
        """Returns the path and the body of a greedy, streamed request."""
        if self._protocol == "tgi":
            return "/generate_stream", {"inputs": prompt, "parameters": {"max_new_tokens": new_tokens}}
        return "/v1/completions", {
            "model": self._model_name,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _is_last(self, event: dict[str, Any]) -> bool:
        """Whether an event carries a reply's last token."""
        if self._protocol == "tgi":
            return event.get("generated_text") is not None
        return event["choices"][0]["finish_reason"] is not None

    @contextmanager
    def _open(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        """Yields the response to a POST of `body`, or to a GET. Any failure while it is read is a `ServerError`."""
        url = self._url
        connection_type = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        target = url.path.rstrip("/").removesuffix("/v1") + path
        try:
            with closing(connection_type(url.netloc, timeout=_SILENCE_SECONDS)) as connection:
                if body is None:
                    connection.request("GET", target, headers=self._headers)
                else:
                    connection.request("POST", target, json.dumps(body), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    answer = response.read(_MAX_QUOTED_BYTES).decode(errors="replace")
                    raise ServerError(f"the server answered {path} with {response.status}: {answer}")
                yield response
        except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
            message = f"cannot use {url.netloc} as a server of the {self._protocol} protocol: {error}"
            raise ServerError(message) from None


def _events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """Yields the JSON of each server-sent event."""
    for line in response:
        field, _, data = line.partition(b":")
        if field == b"data" and data.strip() != b"[DONE]":
            yield json.loads(data)
