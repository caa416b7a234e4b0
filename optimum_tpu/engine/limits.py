"""The sizes that are fixed at load, and the few shapes that follow from them."""

from dataclasses import dataclass
from functools import cached_property

from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError


def _ladder(first: int, factor: int, last: int) -> tuple[int, ...]:
    sizes = [first]
    while sizes[-1] < last:
        sizes.append(sizes[-1] * factor)
    return (*sizes[:-1], -(-last // first) * first)


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_total_tokens: int
    max_batch_size: int
    max_step_tokens: int
    page_size: int
    pages: int
    devices: int = 1
    min_step_tokens: int = 1
    search_bits: int = 1  # of the sampler's thresholds, found in each pass over the scores

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def pages_per_sequence(self) -> int:
        return -(-self.max_total_tokens // self.page_size)

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        """A step is padded to the first of these that holds its tokens."""
        return _ladder(self.min_step_tokens, 2, self.max_step_tokens)

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """The same for the rows that the head and the sampler run on. The devices share the rows evenly."""
        return _ladder(self.devices, 4, self.max_batch_size)

    def check(self, request: Request) -> None:
        """Refuses what could never be served. XLA would clamp a bad token id without a word."""
        prompt, new = len(request.prompt), request.max_new_tokens
        if prompt + new > self.max_total_tokens:
            raise InvalidInputError(
                f"the prompt's {prompt} tokens and {new} new ones exceed the limit of {self.max_total_tokens} "
                "(max_total_tokens): shorten the prompt or ask for fewer new tokens"
            )
        for name, ids in (("the prompt", request.prompt), ("`logit_bias`", request.sampling.logit_bias)):
            if len(ids) and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                bad = min(ids) if min(ids) < 0 else max(ids)
                raise InvalidInputError(f"{name} has token id {bad}, outside the vocabulary of {self.vocab_size}")
