"""The terms that both protocols are translated into: jobs go in, and pieces of text come out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from optimum_tpu.engine.request import Request, Token, Update
from optimum_tpu.text.stream import Decode, Detokenizer, StopStrings

Json = dict[str, Any]
Ending = Literal["length", "eos", "stop"]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON cannot spell


@dataclass(frozen=True)
class Job:
    """One sequence to generate."""

    request: Request
    decode: Decode
    stop: Sequence[str] = ()
    keep_stop: bool = False  # the text ends with its stop string, so none needs holding back


@dataclass(frozen=True, slots=True)
class Piece:
    """A token, and the text that it released. A job's last piece, and only that one, has `ending`."""

    index: int  # of its job
    token: Token | None  # None if no token was asked for
    text: str
    offset: int  # where the token begins in the generated text
    ending: Ending | None
    prompt: tuple[Token, ...] | None


class Exchange(Protocol):
    """One HTTP request, in its own protocol. It is made on a worker thread, where it may take its time."""

    jobs: list[Job]
    characters: int  # in the prompts

    def reply(self, outputs: list[list[Piece]]) -> Any:
        """The whole reply, from the pieces of each job."""


class StreamedExchange(Exchange, Protocol):
    def events(self, piece: Piece) -> Iterator[Json | str]:
        """What a stream says of this piece. A string is sent as it is."""


class Writer:
    """Turns one job's updates into pieces."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._detokenizer = Detokenizer(job.decode, job.request.prompt)
        self._stops = StopStrings(job.stop)
        self._decoded = self._passed = 0  # characters that went into the stop strings, and came out
        self.tokens = 0
        self.ended = False

    def push(self, update: Update) -> Piece:
        token, stops, offset = update.token, self._stops, self._decoded
        decoded = self._detokenizer.push(token.id) if token and update.finish != "eos" else ""
        decoded += self._detokenizer.flush() if update.finish else ""
        text = stops.push(decoded) + (stops.flush() if update.finish else "")
        self._decoded += len(decoded)
        self._passed += len(text)
        ending: Ending | None = None
        if stops.matched is not None:
            ending, decoded = "stop", decoded[: self._passed + len(stops.matched) - offset]
        elif update.finish:
            ending = "eos" if update.finish == "eos" else "length"
        self.tokens += token is not None
        self.ended = ending is not None
        return Piece(update.index, token, decoded if self._job.keep_stop else text, offset, ending, update.prompt)


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LEAST_LOGPROB)
