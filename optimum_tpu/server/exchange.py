"""What the server needs of a protocol: one HTTP request's sequences going in, and its reply coming out."""

from collections.abc import Iterator
from typing import Any, Protocol

from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import Piece, ReplyDecoder


class Exchange(Protocol):
    """One HTTP request, in its own protocol. It is made on a worker thread, where it may take its time."""

    decoders: list[ReplyDecoder]  # one for each sequence to generate, with its request
    prompt_characters: int

    def reply(self, outputs: list[list[Piece]]) -> Any:
        """Returns the body of the whole reply, from the pieces of each sequence."""


class StreamedExchange(Exchange, Protocol):
    def events(self, piece: Piece) -> Iterator[Json | str]:
        """Yields what a stream says of this piece. A string is sent as it is."""
