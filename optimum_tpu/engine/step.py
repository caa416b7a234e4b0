"""What the scheduler hands to an executor, and what comes back."""

from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from optimum_tpu.engine.hidden import States
from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import Request, Token, Top
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.speculation.drafts import Draft


class Chunk(NamedTuple):
    """The tokens of one sequence that run in one step: positions `start` to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    is_last: bool  # it reaches the sequence's end, so the next token follows from it


Masks = Mapping[Chunk, np.ndarray]  # from `Constraint.allowed()`, for the draws that have one


class Slots(NamedTuple):
    """For each chunk, where its sequence's own state lies before the step, and where it goes."""

    read: list[int]
    write: list[int]


class PageCopy(NamedTuple):
    pool: int
    source: int
    target: int


@dataclass(frozen=True)
class Step:
    """What one launch runs. If every chunk decodes, with drafts or without, the devices may repeat the step."""

    chunks: list[Chunk]  # one for each sequence, oldest first, but those with drafts last
    tokens: int  # in all the chunks
    draws: list[Chunk]  # those after which a token is drawn. A chunk with drafts is here once for each token.
    repeats: int  # each runs the tokens that the one before drew. A sequence sits out those past its `max_length`.
    admitted: list[Sequence]  # those that start to run, for the first time or after a preemption
    pages: list[list[array]]  # in each table, of each chunk's sequence. They hold until the next step is scheduled.
    slots: Slots | None  # if any layer keeps a state for each sequence
    copies: list[PageCopy]  # to be made before the layers run
    drafts: Mapping[Sequence, Draft]  # with which chunks end. If there are any, a token is drawn after every token.

    @property
    def places(self) -> list[int]:
        """Where each draw's last token lies among the step's."""
        if self.drafts:
            return list(range(self.tokens))
        return [end - 1 for chunk, end in self.with_ends() if chunk.is_last and chunk.sequence.request.max_new_tokens]

    @property
    def masks_along_drafts(self) -> Masks:
        masks = {sequence: iter(draft.masks) for sequence, draft in self.drafts.items() if draft.masks}
        along = ((draw, next(masks[draw.sequence])) for draw in self.draws if draw.sequence in masks)
        return {draw: mask for draw, mask in along if mask is not None} if masks else {}

    def with_ends(self) -> Iterator[tuple[Chunk, int]]:
        """Yields each chunk, and where it ends among the step's tokens."""
        end = 0
        for chunk in self.chunks:
            end += chunk.stop - chunk.start
            yield chunk, end


@dataclass
class StepResult:
    # For each of the draws, a token from each repeat, which may be NO_TOKEN. Those after a sequence's end mean nothing.
    tokens: list[list[int]] = field(default_factory=list)
    logprobs: dict[Sequence, list[float]] = field(default_factory=dict)  # if wanted: by draw, and then by repeat
    tops: dict[Sequence, list[Top]] = field(default_factory=dict)  # likewise
    # One entry for each of the sequence's `unscored` positions that the step ran, in order.
    prompt_logprobs: dict[Sequence, list[Token]] = field(default_factory=dict)
    logits: dict[Sequence, list[np.ndarray]] = field(default_factory=dict)  # or one for its draw, with `drawn_logits`
    hidden_states: dict[Sequence, States] = field(default_factory=dict)  # of the missing positions that it ran

    def keep_logprobs(self, sequence: Sequence, kept: list[int]) -> None:
        """Drops a sequence's logprobs but for those at these indices. The others came after rejected drafts."""
        if logprobs := self.logprobs.get(sequence):
            self.logprobs[sequence] = [logprobs[index] for index in kept]
        if tops := self.tops.get(sequence):
            self.tops[sequence] = [tops[index] for index in kept]


class Executor(Protocol):
    """Runs steps. It reads the sequences, and never changes them."""

    @property
    def limits(self) -> Limits: ...

    @property
    def compilations(self) -> int: ...

    def compile_all(self) -> None:
        """Compiles every program that any step can need."""

    def prepare(self, request: Request) -> None:
        """Raises unless the model can take the request's embeddings, and give its hidden states."""

    def forward(self, step: Step) -> None:
        """Starts the layers, and does not wait. A chunk may end in a token of the last `sample` that is unread."""

    def sample(self, step: Step, masks: Masks) -> Callable[[], StepResult]:
        """Starts the rest of the step after its `forward`, and returns the function that waits for the result."""

    def reset(self) -> None:
        """Drops all state on the devices, after a step that failed."""

    def close(self) -> None: ...
