"""Loads a server from as many processes as it takes for the clients not to be the limit."""

import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from typing import IO, Any, cast

import numpy as np

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.tools.bench import clients
from optimum_tpu.tools.bench.clients import PROTOCOLS, Client, Load, ServerError, Trace
from optimum_tpu.tools.bench.results import Result

_CLIENTS_PER_PROCESS = 32
_WORKER = f"from {clients.__name__} import work; work()"


def load_server(url: str, protocol: str, load: Load, key: str | None = None) -> list[Result]:
    """Measures throughput, and for streams the times to the first token and between tokens."""
    if protocol not in PROTOCOLS:
        raise InvalidInputError(f"the protocol must be one of {', '.join(PROTOCOLS)}, not {protocol!r}")
    processes = min(ceil_div(load.clients, _CLIENTS_PER_PROCESS), ceil_div(os.cpu_count() or 1, 2))
    traces = run_clients(Client(url, protocol, load, key), processes)

    seconds = max(trace.ended for trace in traces) - min(trace.sent for trace in traces)
    tokens = sum(trace.tokens for trace in traces)
    details = {"clients": load.clients, "requests": load.requests, "tokens": tokens, "seconds": seconds}
    results = [Result("HTTP throughput", tokens / seconds, "tokens/s", details=details)]
    if load.streamed:
        results.append(_percentiles("HTTP time to first token", [x.arrivals[0] - x.sent for x in traces]))
    if gaps := [later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals)]:
        results.append(_percentiles("HTTP time between tokens", gaps))
    return results


def run_clients(client: Client, processes: int) -> list[Trace]:
    """Shares the load out among the processes, which start together once all have loaded their modules."""
    prompts = client.load.prompts()
    with ExitStack() as stack:
        workers = []
        for _ in range(processes):
            worker = subprocess.Popen([sys.executable, "-c", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            _receive(worker)
        for index, worker in enumerate(workers):
            threads = len(range(index, client.load.clients, processes))
            with cast(IO[bytes], worker.stdin) as pipe:
                pickle.dump((client, prompts[index::processes], threads), pipe)
        return [trace for worker in workers for trace in _receive(worker)]


def _receive(worker: subprocess.Popen) -> Any:
    try:
        message = pickle.load(cast(IO[bytes], worker.stdout))
    except EOFError:
        raise ServerError(f"a process of clients ended with status {worker.wait()}") from None
    if isinstance(message, ServerError):
        raise message
    return message


def _percentiles(name: str, seconds: list[float]) -> Result:
    """Returns the mean, with percentiles. Tokens come a few at a time, so the median between two is often 0."""
    details = {f"p{rank}": float(np.percentile(seconds, rank)) * 1000 for rank in (50, 90, 99)}
    return Result(name, float(np.mean(seconds)) * 1000, "ms", details=details)
