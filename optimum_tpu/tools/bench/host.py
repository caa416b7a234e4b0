"""The host's own work, from the scheduler to the listener, over programs that do nothing."""

import statistics
import time
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.limits import MAX_REPEATS, Limits, Pace
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.engine.runner import StepReport
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.tools.bench.request_sets import MODEL_CARD_SAMPLING
from optimum_tpu.tools.bench.results import Result

_SEQUENCES = 256
_NEW_TOKENS = 257
_LIMITS = Limits(
    vocab_size=1024,
    max_total_tokens=131072,
    max_batch_size=_SEQUENCES,
    max_step_tokens=2048,
    page_size=256,
    pool_pages=(4096,),
)
_FOUR_REPEATS = Pace(weights=0.003)  # as a model of 1B has them on an H100, at this batch size
_NO_REPEATS = Pace(weights=1.0)
_GREEDY = Sampling()


def measure() -> list[Result]:
    """Measures microseconds for each token while 256 sequences decode."""
    usual = _microseconds_per_token()
    variants = {
        "sampled": _microseconds_per_token(sampling=Sampling(**MODEL_CARD_SAMPLING)),
        "ten times the length": _microseconds_per_token(length=2000),
        "ten times the queue": _microseconds_per_token(waiting=1000),
        "one step a launch": _microseconds_per_token(pace=_NO_REPEATS),
    }
    results = [
        Result(f"host alone, {_SEQUENCES} sequences of 200 tokens, 100 waiting, four steps a launch", usual, "µs")
    ]
    return results + [Result(f"host alone, {name}", x, "µs", {"the usual": usual}) for name, x in variants.items()]


def _microseconds_per_token(
    length: int = 200, waiting: int = 100, sampling: Sampling = _GREEDY, pace: Pace = _FOUR_REPEATS
) -> float:
    engine = Engine(DeviceExecutor(_idle_programs(replace(_LIMITS, pace=pace))))
    reports: list[tuple[float, StepReport]] = []
    engine.on_step = lambda report: reports.append((time.perf_counter(), report))
    prompts = np.random.default_rng(0).integers(_LIMITS.vocab_size, size=(_SEQUENCES + waiting, length)).tolist()
    new_tokens = _NEW_TOKENS + _SEQUENCES * length // _LIMITS.max_step_tokens  # the first must outlast all prefill
    running = [Request(prompt, new_tokens, sampling) for prompt in prompts[:_SEQUENCES]]
    engine.complete(running + [Request(prompt, 1) for prompt in prompts[_SEQUENCES:]])
    engine.close()
    return statistics.median(
        1e6 * (ended - started) / (report.tokens * report.repeats)
        for (started, _), (ended, report) in pairwise(reports)
        if report.tokens == report.sequences == _SEQUENCES
    )


def _idle_programs(limits: Limits) -> Any:
    def nothing(*_: Any, **__: Any) -> None:
        pass

    return SimpleNamespace(
        stages=SimpleNamespace(limits=limits, width=limits.vocab_size, has_pages=True),
        runtime=SimpleNamespace(start_read=nothing, read=np.asarray),
        arrays={"drawn": np.full((MAX_REPEATS, limits.max_batch_size), limits.vocab_size - 1, np.int32)},
        compile=nothing,
        run=nothing,
        close=nothing,
    )
