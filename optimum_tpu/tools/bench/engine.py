"""The engine's workloads, all through `generate()`."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimum_tpu.api.model import Model
from optimum_tpu.executor.executor import DeviceExecutor
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.tools.bench.ceilings import Ceilings
from optimum_tpu.tools.bench.device import Rates
from optimum_tpu.tools.bench.request_sets import FIXED_LENGTH, RequestSet, seconds
from optimum_tpu.tools.bench.results import Result

# Runs some work, and returns the share of its time that each kind of kernel took.
Profiler = Callable[[Callable[[], object]], dict[str, float]]

_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1}
_REPEATS = 3
# `decode` is timed between these two tokens of the last sequence, while every sequence is decoding.
_DECODE_FIRST_TIMED = 8
_DECODE_LAST_TIMED = 72
_DECODE_OUTPUT = 128
# The prompts are this much short of the stated context, which the sequences pass while they are timed.
_DECODE_SHORTFALL = 56
_SHARED_PREFIX = 2000
_AFTER_THE_PREFIX = 16
_TURN_TOKENS = 64  # in a reply, and in the message that follows it


class _TimingStreamer:
    """Notes when each column of tokens arrives. The first is the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class EngineWorkloads:
    """Measures one loaded model."""

    def __init__(self, loaded: Loaded, rates: Rates, profiler: Profiler | None = None) -> None:
        self._loaded = loaded
        self._model = Model(loaded)
        self._profiler = profiler
        self._ceilings = Ceilings(loaded.blueprint, rates)
        self._vocab_size = loaded.limits.vocab_size
        self._on_cpu = loaded.runtime.platform == "cpu"

    @property
    def decode_size(self) -> tuple[int, int]:
        """The sequences in a batch that decodes, and the tokens that each has behind it."""
        return (16, 256) if self._on_cpu else (64, 1024)

    @property
    def prefill_size(self) -> int:
        return 512 if self._on_cpu else 4096

    def compile_greedy(self, step_tokens: Iterable[int]) -> None:
        """Compiles side by side what greedy steps of these sizes need, which is a fraction of a warm-up."""
        executor = self._loaded.engine.executor
        assert isinstance(executor, DeviceExecutor)
        limits = executor.limits
        layers = [("layers", limits.token_bucket(min(tokens, limits.max_step_tokens))) for tokens in step_tokens]
        most_rows = limits.row_bucket(min(self.decode_size[0], limits.max_batch_size))
        heads = [("head", rows) for rows in limits.row_buckets if rows <= most_rows]
        executor.programs.compile([*layers, *heads, ("reset", 0)])

    def throughput(self, requests: RequestSet) -> Result:
        """Measures generated tokens a second, prefill included."""
        if not requests.is_uniform:  # no one run meets every shape
            self._loaded.warm_up()
        rate = self._tokens_per_second(requests)
        ceiling = self._ceilings.generation(requests)
        details = self._profile(requests, requests.random_prompts(self._vocab_size))
        return Result(str(requests), rate, "tokens/s", ceiling=ceiling, details=details)

    def decode(self) -> list[Result]:
        """Measures decode steps alone: greedy, and with sampling."""
        sequences, context = self.decode_size
        requests = RequestSet.uniform(sequences, context - _DECODE_SHORTFALL, _DECODE_OUTPUT)
        greedy = self._decode(f"decode, {sequences} sequences at {context} tokens", requests)
        sampled = self._decode("the same with top-p and a penalty", requests, **_SAMPLING)
        return [
            replace(greedy, ceiling=self._ceilings.decode(sequences, context)),
            replace(sampled, peers={"greedy": greedy.value}),
        ]

    def decode_after(self, sequences: int, context: int, **arguments: Any) -> Result:
        """Measures decode steps past long prompts. A first run caches those, so that all then start together."""
        requests = RequestSet.uniform(sequences, context + 1, _DECODE_LAST_TIMED + _DECODE_FIRST_TIMED)
        prompts = requests.random_prompts(self._vocab_size)
        self._generate(torch.stack(prompts), 1, **FIXED_LENGTH, **arguments)
        result = self._decode(f"decode, {sequences} × {context} tokens", requests, prompts, **arguments)
        return replace(result, ceiling=self._ceilings.decode(sequences, context))

    def prefill(self, length: int | None = None) -> list[Result]:
        """Measures prompt tokens a second, for one long prompt."""
        length = length or self.prefill_size
        requests = RequestSet.uniform(1, prompt=length, output=1)
        rate = length * self._tokens_per_second(requests)
        ceiling = length * self._ceilings.generation(requests)
        details = self._profile(requests, requests.random_prompts(self._vocab_size))
        return [Result(f"prefill of {length} tokens", rate, "tokens/s", ceiling=ceiling, details=details)]

    def prefix(self) -> list[Result]:
        """Measures the first token of a prompt whose start is cached, beside that of the prompt that cached it."""
        requests = RequestSet.uniform(1, prompt=_SHARED_PREFIX + _AFTER_THE_PREFIX, output=1)
        unshared_seconds = []
        shared_seconds = []
        for _ in range(_REPEATS):
            (first,) = requests.random_prompts(self._vocab_size)
            (second,) = requests.random_prompts(self._vocab_size)
            second[:_SHARED_PREFIX] = first[:_SHARED_PREFIX]
            unshared_seconds.append(seconds(self._run, requests, [first]))
            shared_seconds.append(seconds(self._run, requests, [second]))
        name = f"first token after a shared prefix of {_SHARED_PREFIX}"
        return [Result(name, 1 / min(shared_seconds), "requests/s", {"not shared": 1 / min(unshared_seconds)})]

    def turn(self) -> list[Result]:
        """Measures the first token of a chat's second turn, beside a prompt as long of which nothing is cached."""
        history = 512 if self._on_cpu else 8000
        first_turn = RequestSet.uniform(1, prompt=history - _TURN_TOKENS, output=_TURN_TOKENS)
        second_turn = RequestSet.uniform(1, prompt=history + _TURN_TOKENS, output=1)
        cold_seconds = []
        warm_seconds = []
        for _ in range(_REPEATS):
            (prompt,) = second_turn.random_prompts(self._vocab_size)
            opening = prompt[None, : first_turn.prompts[0]]
            prompt[:history] = self._generate(opening, _TURN_TOKENS, **FIXED_LENGTH)[0]
            warm_seconds.append(seconds(self._run, second_turn, [prompt]))
            cold_seconds.append(seconds(self._run, second_turn, second_turn.random_prompts(self._vocab_size)))
        name = f"first token of a second turn, after {history} tokens"
        return [Result(name, 1 / min(warm_seconds), "requests/s", {"cold": 1 / min(cold_seconds)})]

    def scaling(self) -> list[Result]:
        """Measures ten times the prompt, the batch and the queue, each beside the usual size.

        Memory is not measured: on the devices it is fixed at load, whatever the requests.
        """
        length = 64 if self._on_cpu else 1024
        batch = 3 if self._on_cpu else 24
        queue = 32 if self._on_cpu else 256
        return [
            self._tenfold("prompt", RequestSet.uniform(1, length, 1), RequestSet.uniform(1, 10 * length, 1)),
            self._tenfold("batch", RequestSet.uniform(batch, 16, 16), RequestSet.uniform(10 * batch, 16, 16)),
            self._tenfold("queue", RequestSet.uniform(queue, 8, 4), RequestSet.uniform(10 * queue, 8, 4)),
        ]

    def _decode(self, name: str, requests: RequestSet, given: list[Tensor] | None = None, **arguments: Any) -> Result:
        durations = []
        for _ in range(_REPEATS):
            prompts = given or requests.random_prompts(self._vocab_size)
            streamer = _TimingStreamer()
            self._run(requests, prompts, streamer=streamer, **arguments)
            durations.append(streamer.times[_DECODE_LAST_TIMED] - streamer.times[_DECODE_FIRST_TIMED])
        tokens = len(prompts) * (_DECODE_LAST_TIMED - _DECODE_FIRST_TIMED)
        details = self._profile(requests, prompts, **arguments)  # they are cached, so the profile has little prefill
        return Result(name, tokens / min(durations), "tokens/s", details=details)

    def _tenfold(self, dimension: str, usual: RequestSet, tenfold: RequestSet) -> Result:
        peers = {str(usual): self._all_tokens_per_second(usual)}
        return Result(f"ten times the {dimension}: {tenfold}", self._all_tokens_per_second(tenfold), "tokens/s", peers)

    def _run(self, requests: RequestSet, prompts: list[Tensor], **arguments: Any) -> None:
        """Generates for uniform requests in one call, and for others in a call each, from as many threads."""
        generate = partial(self._generate, **FIXED_LENGTH | requests.arguments | arguments)
        if requests.is_uniform:
            generate(torch.stack(prompts), requests.outputs[0])
            return
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(generate, (prompt[None] for prompt in prompts), requests.outputs))

    def _generate(self, ids: Tensor, new_tokens: int, /, **arguments: Any) -> Any:
        return self._model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **arguments)

    def _tokens_per_second(self, requests: RequestSet) -> float:
        return requests.tokens_per_second(partial(self._run, requests), self._vocab_size)

    def _all_tokens_per_second(self, requests: RequestSet) -> float:
        """Returns the rate of prompt tokens and generated ones together, in one timed run."""
        generated_per_second = self._tokens_per_second(replace(requests, repeats=1))
        return generated_per_second * (1 + sum(requests.prompts) / sum(requests.outputs))

    def _profile(self, requests: RequestSet, prompts: list[Tensor], **arguments: Any) -> dict[str, float]:
        if self._profiler is None:
            return {}
        return self._profiler(partial(self._run, requests, prompts, **arguments))
