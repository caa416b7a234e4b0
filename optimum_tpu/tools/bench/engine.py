"""The engine's workloads, all through `generate()`."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimum_tpu.api.model import Model
from optimum_tpu.tools.bench import host
from optimum_tpu.tools.bench.ceilings import Ceilings
from optimum_tpu.tools.bench.device import Rates
from optimum_tpu.tools.bench.jobs import PLAIN, Job, seconds
from optimum_tpu.tools.bench.results import Result

Profiler = Callable[[Callable[[], object]], dict[str, float]]
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1}


class _Clock:
    """A streamer that notes when each column of tokens arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Workloads:
    def __init__(self, model: Model, rates: Rates, profiler: Profiler | None = None) -> None:
        self._model, self._profiler = model, profiler or (lambda work: {})
        self._blueprint = model._loaded.blueprint
        self._ceilings = Ceilings(self._blueprint, rates)
        self._vocab_size, self._small = self._blueprint.limits.vocab_size, self._blueprint.runtime.platform == "cpu"

    def throughput(self, job: Job) -> Result:
        if not job.is_even:
            self._model._loaded.engine.warm_up()
        ceiling = self._ceilings.generation(job)
        return Result(str(job), self._rate(job), "tokens/s", ceiling=ceiling, details=self._profile(job))

    def decode(self) -> list[Result]:
        """Timed between the 8th and the 72nd token of the last sequence, while every sequence is decoding."""
        sequences, context = (16, 256) if self._small else (64, 1024)
        job, name = Job.even(sequences, context - 56, 128), f"{sequences} sequences at {context} tokens"

        def measure(name: str, **settings: Any) -> Result:
            clocks = [_Clock() for _ in range(3)]
            for clock in clocks:
                self._run(job, ids := job.draw(self._vocab_size), streamer=clock, **settings)
            rate = max(64 * sequences / (clock.times[72] - clock.times[8]) for clock in clocks)
            cached = partial(self._run, job, ids, **settings)  # so that the profile has little prefill
            return Result(name, rate, "tokens/s", details=self._profiler(cached))

        greedy, sampled = measure(f"decode, {name}"), measure("the same with top-p and a penalty", **_SAMPLING)
        ceiling = self._ceilings.decode(sequences, context)
        return [replace(greedy, ceiling=ceiling), replace(sampled, peers={"greedy": greedy.value})]

    def prefill(self) -> list[Result]:
        length = 512 if self._small else 4096
        job = Job.even(1, length, 1)
        rate, ceiling = length * self._rate(job), length * self._ceilings.generation(job)
        return [Result(f"prefill of {length} tokens", rate, "tokens/s", ceiling=ceiling, details=self._profile(job))]

    def prefix(self) -> list[Result]:
        job, times = Job.even(1, 2016, 1), []
        for _ in range(3):
            (first,), (second,) = job.draw(self._vocab_size), job.draw(self._vocab_size)
            second[:2000] = first[:2000]
            times.append([seconds(self._run, job, [ids]) for ids in (first, second)])
        cold, warm = np.min(times, 0)
        return [Result("first token after a shared prefix of 2000", 1 / warm, "requests/s", {"not shared": 1 / cold})]

    def scaling(self) -> list[Result]:
        """Each beside the usual size. Memory on the devices is fixed at load, whatever the job."""
        length, results = 64 if self._small else 1024, []
        for name, usual, tenfold in (
            ("prompt", Job.even(1, length, 1), Job.even(1, 10 * length, 1)),
            ("batch", Job.even(3 if self._small else 24, 16, 16), Job.even(30 if self._small else 240, 16, 16)),
            ("queue", Job.even(32 if self._small else 256, 8, 4), Job.even(320 if self._small else 2560, 8, 4)),
        ):
            few, many = (
                self._rate(replace(job, repeats=1)) * (1 + job.prompts[0] / job.outputs[0]) for job in (usual, tenfold)
            )
            results.append(Result(f"ten times the {name}: {tenfold}", many, "tokens/s", {str(usual): few}))
        baseline = {"200 tokens, 100 waiting": host.steps_per_second(self._blueprint.limits, 200, 100)}
        for length, waiting in ((2000, 100), (200, 1000)):
            name = f"host alone, {length} tokens, {waiting} waiting"
            results.append(
                Result(name, host.steps_per_second(self._blueprint.limits, length, waiting), "steps/s", baseline)
            )
        return results

    def _run(self, job: Job, prompts: list[Tensor], **settings: Any) -> None:
        def generate(ids: Tensor, new: int) -> None:
            self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **PLAIN | settings)

        if job.is_even:
            return generate(torch.stack(prompts), job.outputs[0])
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(generate, (ids[None] for ids in prompts), job.outputs))

    def _rate(self, job: Job) -> float:
        return job.rate(partial(self._run, job), self._vocab_size)

    def _profile(self, job: Job) -> dict[str, float]:
        return self._profiler(partial(self._run, job, job.draw(self._vocab_size)))
