"""What one client's costly or invalid requests do to another's stream."""

import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from urllib.parse import urlsplit

import numpy as np

from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.server.launch import in_background
from optimum_tpu.server.listening import tune_interpreter
from optimum_tpu.server.settings import Settings, default_http_processes
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench import disturbances
from optimum_tpu.tools.bench.clients import Client, Load, ServerError
from optimum_tpu.tools.bench.http import run_clients
from optimum_tpu.tools.bench.results import Result

_STREAM = Load(clients=1, requests=2, prompt_words=8, new_tokens=256)
_STREAMING_SECONDS = 4  # in each measurement
_DISTURBER = f"import sys; from {disturbances.__name__} import disturb; disturb(*sys.argv[1:])"


def measure(loaded: Loaded, tokenizer: Tokenizer) -> Iterator[Result]:
    """Measures a stream's gaps between tokens under each disturbance."""
    loaded.warm_up()
    tune_interpreter()
    settings = Settings(port=0, log_level="WARNING", http_processes=default_http_processes())
    with in_background(settings, TextModel(loaded, tokenizer)) as url:
        yield from compare_with_usual(url, disturbances.DISTURBANCES, _STREAMING_SECONDS)


def compare_with_usual(url: str, names: Collection[str], seconds: float) -> Iterator[Result]:
    """Yields the p99 gap under each disturbance, beside that of the same streams just before it.

    One long stall is one gap among thousands, which no percentile shows. So the longest is there too.
    """
    for name in names:
        usual = _gaps(url, seconds)
        with _disturbed(url, name):
            gaps = _gaps(url, seconds)
        yield Result(
            f"p99 gap between tokens, beside {name}",
            float(np.percentile(gaps, 99)),
            "ms",
            peers={"the usual": float(np.percentile(usual, 99))},
            details={"longest": float(gaps.max()), "the usual longest": float(usual.max())},
        )


def _gaps(url: str, seconds: float) -> np.ndarray:
    """Streams one reply after another for at least so long, and returns the milliseconds between their tokens."""
    client = Client(url, "tgi", _STREAM, key=None)  # this protocol has an event even for a token without text
    end = time.monotonic() + seconds
    traces = run_clients(client, processes=1)
    while time.monotonic() < end:
        traces += run_clients(client, processes=1)
    return 1000 * np.array([later - earlier for trace in traces for earlier, later in pairwise(trace.arrivals)])


@contextmanager
def _disturbed(url: str, name: str) -> Iterator[None]:
    """Has another process send the disturbance meanwhile, and waits for the end of its last round."""
    command = [sys.executable, "-c", _DISTURBER, name, str(urlsplit(url).port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        yield
    if process.returncode:
        raise ServerError(f"the client that sends {name} failed: its error is above")
