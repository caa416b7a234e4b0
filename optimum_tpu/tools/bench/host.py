"""The host's own work in a step, with no device behind it."""

import time
from dataclasses import replace

import numpy as np

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request
from optimum_tpu.engine.scheduler import Scheduler
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.executor.packing import pack

_SEQUENCES = 32


def steps_per_second(limits: Limits, length: int, waiting: int) -> float:
    """Times the scheduling and packing of decode steps, for prompts of `length` tokens and a queue of `waiting`."""
    limits = replace(limits, max_total_tokens=4096, max_batch_size=_SEQUENCES, pages=10**4)
    scheduler = Scheduler(replace(limits, max_step_tokens=_SEQUENCES * length))
    for prompt in np.random.default_rng(0).integers(limits.vocab_size, size=(_SEQUENCES + waiting, length)):
        scheduler.add(Sequence(Request(prompt.tolist(), 1000), 0, print))
    times = []
    for _ in range(500):
        started = time.perf_counter()
        step = scheduler.schedule()
        assert step
        pack(step, limits, step.tokens, drawn_rows={})
        for chunk in step.chunks:
            chunk.sequence.tokens.append(0)
        times.append(time.perf_counter() - started)
    return 1 / float(np.percentile(times, 10))  # a low one, since the machine's noise only adds
