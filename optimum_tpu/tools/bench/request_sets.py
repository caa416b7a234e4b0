"""The sets of requests that the engine and transformers both run, and how a run is timed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

# Arguments of `generate()` under which every row is greedy and runs to its length.
FIXED_LENGTH: dict[str, Any] = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
MODEL_CARD_SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}


@dataclass(frozen=True)
class RequestSet:
    """The lengths of requests that arrive together."""

    prompts: tuple[int, ...]  # tokens in each request's prompt
    outputs: tuple[int, ...]  # tokens that each request generates
    repeats: int = 2  # of the timed run
    arguments: dict[str, Any] = field(default_factory=dict)  # of `generate()`, beside FIXED_LENGTH

    @classmethod
    def uniform(cls, count: int, prompt: int, output: int) -> "RequestSet":
        """Returns requests that all have the same lengths."""
        return cls((prompt,) * count, (output,) * count)

    @classmethod
    def mixed(cls, count: int, shortest: int, longest: int) -> "RequestSet":
        """Returns requests of random lengths, which are the same in every run."""
        generator = torch.Generator().manual_seed(0)
        prompts, outputs = torch.randint(shortest, longest + 1, (2, count), generator=generator).tolist()
        return cls(tuple(prompts), tuple(outputs), repeats=1)

    @property
    def is_uniform(self) -> bool:
        return len(set(self.prompts)) == 1 and len(set(self.outputs)) == 1

    def __str__(self) -> str:
        if self.is_uniform:
            arguments = "".join(f", {name}={value}" for name, value in self.arguments.items())
            return f"{len(self.prompts)} × ({self.prompts[0]} + {self.outputs[0]}) tokens{arguments}"
        return f"{len(self.prompts)} requests of {min(self.prompts)} to {max(self.prompts)} tokens, in and out"

    def random_prompts(self, vocab_size: int) -> list[Tensor]:
        """Returns new prompts each time, or the prefix cache would flatter the engine."""
        return [torch.randint(vocab_size, (length,)) for length in self.prompts]

    def tokens_per_second(self, run: Callable[[list[Tensor]], object], vocab_size: int, warm_ups: int = 1) -> float:
        """Returns the rate at which `run` generates tokens in its best repeat. The time includes prefill."""
        for _ in range(warm_ups):
            run(self.random_prompts(vocab_size))
        best = min(seconds(run, self.random_prompts(vocab_size)) for _ in range(self.repeats))
        return sum(self.outputs) / best


def seconds(function: Callable[..., object], *arguments: Any) -> float:
    """Returns how long the call takes."""
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def request_sets_for(platform: str) -> dict[str, RequestSet]:
    """Returns the requests of each workload that is compared with transformers."""
    if platform == "cpu":
        one = RequestSet.uniform(1, prompt=8, output=64)
        sixteen = many = RequestSet.uniform(16, prompt=8, output=64)
        crowd = RequestSet.uniform(64, prompt=8, output=64)
        traffic = RequestSet.mixed(32, shortest=8, longest=64)
    else:
        one = RequestSet.uniform(1, prompt=128, output=128)
        sixteen = RequestSet.uniform(16, prompt=128, output=128)
        many = RequestSet.uniform(64, prompt=896, output=128)
        crowd = RequestSet.uniform(256, prompt=128, output=256)
        traffic = RequestSet.mixed(256, shortest=100, longest=1024)
    return {
        "one": one,
        "sampled": replace(one, arguments={"do_sample": True, **MODEL_CARD_SAMPLING}),
        "many": many,
        "crowd": crowd,
        "traffic": traffic,
        "scores": replace(sixteen, arguments={"output_scores": True, "return_dict_in_generate": True}),
        "ngrams": replace(one, arguments={"no_repeat_ngram_size": 3}),
        "beams": replace(one, arguments={"num_beams": 4}),
    }
