"""What came of a row, before an output's format gives it a shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import FinishReason


@dataclass(frozen=True)
class Choice:
    message: Json  # as OpenAI's chats spell it
    ending: FinishReason
    tokens: int
    logprobs: list[Json] | Json | None = None

    @property
    def finish_reason(self) -> str:
        if self.ending == "length":
            return "length"
        return "tool_calls" if "tool_calls" in self.message else "stop"


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    choices: Sequence[Choice]
    is_chat: bool
    flaw: str | None = None  # why it is not what the row asked for

    @property
    def completion_tokens(self) -> int:
        return sum(choice.tokens for choice in self.choices)


@dataclass(frozen=True)
class Score:
    log_likelihood: float
    perplexity: float
    prompt_tokens: int
    scored_tokens: int


@dataclass(frozen=True)
class Embedding:
    embedding: list[float]
    prompt_tokens: int


Answer = Reply | Score | Embedding


@dataclass(frozen=True)
class Outcome:
    position: int
    place: str  # the file and the line
    id: Any  # the row's own, or None
    kept: Mapping[str, Any]
    answer: Answer | None = None
    problem: str | None = None  # why there is no answer
    adapter: str | None = None

    @property
    def error(self) -> str | None:
        cause = self.problem or (self.answer.flaw if isinstance(self.answer, Reply) else None)
        return cause and f"{self.place}: {cause}"
