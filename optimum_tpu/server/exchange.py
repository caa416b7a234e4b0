"""What the server needs of a protocol: one HTTP request's sequences going in, and its reply coming out."""

from typing import Any, Protocol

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
