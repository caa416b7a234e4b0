"""The generation jobs that the engine and its peer both run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

PLAIN: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}  # every row runs to its length


@dataclass(frozen=True)
class Job:
    prompts: tuple[int, ...]  # the length of each request's prompt, and of its output
    outputs: tuple[int, ...]
    repeats: int = 2

    @classmethod
    def even(cls, sequences: int, prompt: int, output: int) -> "Job":
        return cls((prompt,) * sequences, (output,) * sequences)

    @classmethod
    def mixed(cls, requests: int, shortest: int, longest: int) -> "Job":
        lengths = torch.randint(shortest, longest + 1, (2, requests), generator=torch.Generator().manual_seed(0))
        return cls(tuple(lengths[0].tolist()), tuple(lengths[1].tolist()), repeats=1)

    @property
    def is_even(self) -> bool:
        return len({*zip(self.prompts, self.outputs)}) == 1

    def __str__(self) -> str:
        if self.is_even:
            return f"{len(self.prompts)} × ({self.prompts[0]} + {self.outputs[0]}) tokens"
        return f"{len(self.prompts)} requests of {min(self.prompts)} to {max(self.prompts)} tokens, in and out"

    def draw(self, vocab_size: int) -> list[Tensor]:
        """New prompts each time, or the prefix cache would flatter the engine."""
        return [torch.randint(vocab_size, (length,)) for length in self.prompts]

    def rate(self, run: Callable[[list[Tensor]], object], vocab_size: int, warm_ups: int = 1) -> float:
        """Generated tokens a second, prefill included, in the best repeat."""
        times = [seconds(run, self.draw(vocab_size)) for _ in range(warm_ups + self.repeats)]
        return sum(self.outputs) / min(times[warm_ups:])


def seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def jobs_for(platform: str) -> dict[str, Job]:
    if platform == "cpu":
        return {"one": Job.even(1, 8, 64), "many": Job.even(16, 8, 64), "traffic": Job.mixed(32, 8, 64)}
    return {"one": Job.even(1, 128, 128), "many": Job.even(64, 896, 128), "traffic": Job.mixed(256, 100, 1024)}
