"""The sizes that are fixed at load, and the few shapes that follow from them."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from optimum_tpu.arithmetic import ceil_div, round_up
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import ContextLengthError, InvalidInputError
from optimum_tpu.graph.retention import AllTokens, Table, pages_by_pool

SLOTS_PER_SEQUENCE = 2  # a step may read a snapshot from one, and write the next state to another
MAX_REPEATS = 8  # decode steps in one launch. More would save the host little, and waste more after an EOS token.
# One launch runs while the next is queued, so a newcomer waits for two at most.
_LAUNCH_SECONDS = 0.0125


def _ladder(first: int, factor: int, last: int) -> tuple[int, ...]:
    """Returns sizes that grow by `factor`, and end at the first multiple of `first` that holds `last`."""
    sizes = [first]
    while sizes[-1] < last:
        sizes.append(sizes[-1] * factor)
    return (*sizes[:-1], round_up(last, first))


@dataclass(frozen=True)
class Pace:
    """What a decode step is expected to take, in seconds.

    It is reckoned and never timed. The steps of a launch decide when a finished row leaves the batch, and so how the
    other rows round: by the clock, one seed would not always give one reply.
    """

    weights: float = 0.0
    per_sequence: float = 0.0
    per_cached_token: float = 0.0

    def seconds(self, sequences: int, cached_tokens: int) -> float:
        return self.weights + sequences * self.per_sequence + cached_tokens * self.per_cached_token

    def repeats(self, sequences: int, cached_tokens: int) -> int:
        """Returns how many decode steps of such a batch go into one launch."""
        return _steps_within(_LAUNCH_SECONDS, self.seconds(sequences, cached_tokens))


def repeats_with_drafts(step_seconds: float) -> int:
    """Returns how many steps with drafts go into one launch. None is queued behind it, so it may take twice as long."""
    return _steps_within(2 * _LAUNCH_SECONDS, step_seconds)


def _steps_within(seconds: float, step_seconds: float) -> int:
    return MAX_REPEATS if step_seconds * MAX_REPEATS <= seconds else max(1, int(seconds / step_seconds))


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_total_tokens: int
    max_batch_size: int
    max_step_tokens: int
    page_size: int
    pool_pages: tuple[int, ...]
    tables: tuple[Table, ...] = (Table(AllTokens()),)
    devices: int = 1
    min_step_tokens: int = 1
    search_bits: int = 1  # of the sampler's thresholds, found in each pass over the scores
    state_slots: int = 0  # if any layer keeps a state for each sequence: `SLOTS_PER_SEQUENCE` for the batch, or more
    pace: Pace = Pace()
    hidden_size: int = 0  # of the last layer's hidden state
    has_head: bool = True  # a checkpoint for embeddings may have none, and then gives only hidden states
    max_drafts: int = 0  # that the model was loaded for

    @property
    def pages(self) -> int:
        return sum(self.pool_pages)

    @property
    def cache_tokens(self) -> int:
        """How many tokens the pages hold at least: those of sequences that are too short to have left a window."""
        tables = Counter(table.pool for table in self.tables)
        return min(pages // tables[pool] for pool, pages in enumerate(self.pool_pages)) * self.page_size

    def sequences_held(self, length: int) -> int:
        """Returns how many sequences of this length the pages hold together, so that none is preempted."""

        def are_too_many(sequences: int) -> bool:
            needed = pages_by_pool(self.tables, sequences, length, self.page_size, self.max_step_tokens)
            return any(need > pages for need, pages in zip(needed, self.pool_pages))

        return bisect_left(range(1, self.pages + 1), True, key=are_too_many)

    @property
    def pages_per_sequence(self) -> int:
        return ceil_div(self.max_total_tokens, self.page_size)

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        """The sizes to which a step's tokens are padded."""
        return self._with_room_for_drafts(_ladder(self.min_step_tokens, 2, self.max_step_tokens))

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """The sizes to which the rows of the head and the sampler are padded. The devices share the rows evenly."""
        return self._with_room_for_drafts(_ladder(self.devices, 4, self.max_batch_size))

    @property
    def most_verified(self) -> int:
        """How many tokens a step with drafts may have. A token is drawn after each."""
        return min(self.max_step_tokens, self.row_buckets[-1])

    @property
    def buckets_for_drafts(self) -> list[int]:
        """The buckets of tokens in which a step with drafts may repeat."""
        if not self.max_drafts or self.state_slots:
            return []
        return [bucket for bucket in self.token_buckets if 1 < bucket <= self.token_bucket(self.most_verified)]

    def _with_room_for_drafts(self, ladder: tuple[int, ...]) -> tuple[int, ...]:
        """Adds the size at which one sequence verifies all its drafts."""
        verified = min(1 + self.max_drafts, self.max_step_tokens)
        return tuple(sorted({*ladder, round_up(verified, ladder[0])}))

    def token_bucket(self, tokens: int) -> int:
        return self.token_buckets[bisect_left(self.token_buckets, tokens)]

    def row_bucket(self, rows: int) -> int:
        return self.row_buckets[bisect_left(self.row_buckets, rows)]

    def rows_for_drafts(self, bucket: int) -> int:
        """Returns the one bucket of rows that serves any step with drafts in this bucket of tokens."""
        return self.row_bucket(min(bucket, self.row_buckets[-1]))

    def check(self, request: Request) -> None:
        """Refuses what could never be served. XLA would clamp a bad token id without a word."""
        prompt = len(request.prompt)
        if not self.has_head and (request.max_new_tokens or request.logits or request.prompt_logprobs):
            raise InvalidInputError(
                "this checkpoint was saved without a head, so it gives neither text nor logits: embed with the "
                "feature-extraction pipeline, /v1/embeddings or `batch --embed`"
            )
        new = request.max_new_tokens
        if prompt + new > self.max_total_tokens:
            raise ContextLengthError(
                f"the prompt's {prompt} tokens and {new} new ones exceed the limit of {self.max_total_tokens} "
                "(max_total_tokens): shorten the prompt or ask for fewer new tokens"
            )
        for name, ids in (("the prompt", request.prompt), ("`logit_bias`", request.sampling.logit_bias)):
            if len(ids) and not 0 <= min(ids) <= max(ids) < self.vocab_size:
                bad = min(ids) if min(ids) < 0 else max(ids)
                raise InvalidInputError(f"{name} has token id {bad}, outside the vocabulary of {self.vocab_size}")
