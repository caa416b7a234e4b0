"""What the server needs of a protocol: one HTTP request's sequences going in, and its reply coming out."""

from typing import Any, Protocol

from optimum_tpu.server.errors import ApiError
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece, ReplyDecoder


class Exchange(Protocol):
    """One HTTP request, in its own protocol. It is made on a worker thread, where it may take its time."""

    decoders: list[ReplyDecoder]  # one for each sequence to generate, with its request
    prompt_characters: int

    def reply(self, outputs: list[list[Piece]]) -> Any:
        """Returns the body of the whole reply, from the pieces of each sequence."""


class StreamedExchange(Exchange, Protocol):
    def events(self, piece: Piece) -> list[str]:
        """Returns the data of each event that a stream sends for this piece."""


class TypedEventExchange(Exchange, Protocol):
    """An exchange whose stream names each event by its `type`, and has events of its own for a failure."""

    def events(self, piece: Piece) -> list[Json]:
        """Returns the events that a stream sends for this piece."""

    def failure(self, error: ApiError) -> list[Json]:
        """Returns the last events of a stream that failed."""
