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
from dataclasses import dataclass
from itertools import pairwise
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np

from optimum_tpu.engine.request import Update
from optimum_tpu.errors import InvalidInputError, OptimumTPUError
from optimum_tpu.tools.bench.results import Result

if TYPE_CHECKING:
    from optimum_tpu.loading.load import Loaded
    from optimum_tpu.text.model import Model
    from optimum_tpu.text.tokenizer import Tokenizer

PROTOCOLS = ("openai", "tgi")
_WORDS = "the a river city old king found light over and long road small house under night was of in went".split()
_SILENCE_SECONDS = 600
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
    sent: float
    arrivals: list[float]  # of the events that carry text
    tokens: int


def load_server(url: str, protocol: str = "openai", load: Load = _DEFAULT_LOAD, key: str | None = None) -> list[Result]:
    """Throughput, and the times to the first token and between tokens: the median, with percentiles as details."""
    if protocol not in PROTOCOLS:
        raise InvalidInputError(f"the protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    client = _Client(url, protocol, key)
    started = time.perf_counter()
    pool = ThreadPoolExecutor(load.clients)
    try:
        traces = list(pool.map(lambda prompt: client.stream(prompt, load.new_tokens), load.prompts()))
    finally:
        pool.shutdown(cancel_futures=True)
    seconds, tokens = time.perf_counter() - started, sum(trace.tokens for trace in traces)
    details = {"clients": load.clients, "requests": load.requests, "tokens": tokens, "seconds": seconds}
    firsts = [trace.arrivals[0] - trace.sent for trace in traces]
    gaps = [later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals)]
    return [
        Result("HTTP throughput", tokens / seconds, "tokens/s", details=details),
        _percentiles("HTTP time to first token", firsts),
        *([_percentiles("HTTP time between tokens", gaps)] if gaps else []),
    ]


def compare_with_engine(
    loaded: "Loaded", tokenizer: "Tokenizer", protocol: str = "openai", load: Load = _DEFAULT_LOAD, rounds: int = 3
) -> list[Result]:
    """Gives one engine the same requests by turns, directly and over loopback from a client in another process.

    Returns the median round over HTTP. Its throughput has the median direct round as its peer.
    """
    from optimum_tpu.server.launch import in_background  # only this function needs FastAPI
    from optimum_tpu.server.service import Service
    from optimum_tpu.server.settings import Settings
    from optimum_tpu.text.model import Model

    settings = Settings(port=0, max_concurrent_requests=2 * load.clients)
    model, service = Model("bench", loaded, tokenizer, settings), Service(settings)
    loaded.engine.warm_up()
    _run_directly(model, load)  # so that every timed round finds the same prefixes in the cache
    direct, served = [], []
    service.open(model)
    report_step = loaded.engine.on_step
    with in_background(service) as url:
        for _ in range(rounds):
            loaded.engine.on_step = report_step
            served.append(_load_from_another_process(url, protocol, load))
            loaded.engine.on_step = None  # the server's metrics are part of what it costs
            direct.append(_run_directly(model, load))
    throughput, *times = sorted(served, key=lambda results: results[0].value)[(rounds - 1) // 2]
    peer = statistics.median_low(direct)
    details = {**throughput.details, "share of in-process": throughput.value / peer}
    return [Result(throughput.name, throughput.value, throughput.unit, {"in-process": peer}, details=details), *times]


def _run_directly(model: "Model", load: Load) -> float:
    """Tokens a second. No text is made, and only the end of a request wakes this thread."""
    requests = [model.request(model.tokenizer.encode(prompt), load.new_tokens) for prompt in load.prompts()]
    endings: SimpleQueue[Update] = SimpleQueue()
    tokens = 0

    def listen(update: Update) -> None:
        nonlocal tokens
        tokens += update.token is not None
        if update.finish:
            endings.put(update)

    started = time.perf_counter()
    model.engine.submit(requests[: load.clients], listen)
    for following in range(load.clients, load.clients + len(requests)):
        if error := endings.get().error:
            raise error
        if following < len(requests):
            model.engine.submit([requests[following]], listen)
    return tokens / (time.perf_counter() - started)


def _load_from_another_process(*arguments: Any) -> list[Result]:
    """In this process, the client would take the interpreter lock from the server."""
    done = subprocess.run([sys.executable, "-c", _CLIENT], input=pickle.dumps(arguments), capture_output=True)
    if done.returncode:
        raise ServerError(f"the client failed: {done.stderr.decode(errors='replace').strip()[-400:]}")
    return pickle.loads(done.stdout)


def _percentiles(name: str, seconds: list[float]) -> Result:
    details = {f"p{rank}": float(np.percentile(seconds, rank)) * 1000 for rank in (50, 90, 99)}
    return Result(name, details["p50"], "ms", details=details)


class _Client:
    def __init__(self, url: str, protocol: str, key: str | None) -> None:
        self._url, self._protocol = urlsplit(url), protocol
        if self._url.scheme not in ("http", "https") or not self._url.hostname or self._url.username:
            raise InvalidInputError("the URL must look like http://127.0.0.1:3000")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        if protocol == "openai":  # other servers check the model's name
            with self._open("/v1/models") as response:
                self._model = json.load(response)["data"][0]["id"]

    def stream(self, prompt: str, new_tokens: int) -> _Trace:
        body: dict[str, Any]
        if self._protocol == "tgi":
            path, body = "/generate_stream", {"inputs": prompt, "parameters": {"max_new_tokens": new_tokens}}
        else:
            path, body = "/v1/completions", {"model": self._model, "prompt": prompt, "max_tokens": new_tokens}
            body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        sent, arrivals, tokens, ended = time.perf_counter(), [], None, False
        with self._open(path, body) as response:
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if event.get("error"):
                    raise ServerError(f"the server failed a request: {event['error']}")
                if choices := event.get("choices") or event.get("token"):
                    arrivals.append(time.perf_counter())
                    last = event.get("generated_text") if self._protocol == "tgi" else choices[0]["finish_reason"]
                    ended = ended or last is not None
                if event.get("usage"):  # an event may carry several tokens
                    tokens = event["usage"]["completion_tokens"]
            if not ended:
                raise ServerError("a stream ended before its last token")
        return _Trace(sent, arrivals, tokens or len(arrivals))

    @contextmanager
    def _open(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(kind(url.netloc, timeout=_SILENCE_SECONDS)) as connection:
                target = url.path.rstrip("/").removesuffix("/v1") + path
                connection.request("POST" if body else "GET", target, body and json.dumps(body), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    answer = response.read(400).decode(errors="replace")
                    raise ServerError(f"the server answered {path} with {response.status}: {answer}")
                yield response
        except (OSError, http.client.HTTPException, ValueError, LookupError) as error:
            raise ServerError(
                f"cannot use {url.netloc} as a server of the {self._protocol} protocol: {error}"
            ) from None
