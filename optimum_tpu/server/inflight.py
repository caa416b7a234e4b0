"""Requests while the engine runs them: their updates become text."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable

from optimum_tpu.engine.request import Update
from optimum_tpu.errors import DeviceError
from optimum_tpu.server.engine_client import EngineClient
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.metrics import Lengths, Timings
from optimum_tpu.text.stream import Piece, ReplyDecoder

BACKLOG = 1024  # tokens of each sequence that may wait for a client whose connection is full
_PIECES_AT_ONCE = 32  # a reader writes so many before the other streams get their turn: 4 ms with 20 logprobs each


class InflightRequest:
    """The sequences of one HTTP request. Everything here happens on the event loop.

    They run at the engine's pace, whether or not anybody reads them. `on_end` is called once, when all have ended.
    """

    def __init__(
        self,
        decoders: list[ReplyDecoder],
        engine_client: EngineClient,
        arrival_time: float,
        on_end: Callable[["InflightRequest"], None],
    ) -> None:
        self.decoders = decoders
        self.error: ApiError | None = None
        self._engine_client = engine_client
        self._on_end = on_end
        self._unfinished = len(decoders)
        self._pieces: deque[Piece] = deque()  # those that nobody has read yet
        self._changed = asyncio.Event()
        self._is_streamed = False  # a reader of the whole reply need not wake before its end
        self._sending = False  # the reader is busy with earlier pieces

        self._arrival_time = arrival_time
        self._submit_time = time.monotonic()
        self._first_token_time = 0.0
        self._last_token_time = 0.0
        self._queued_seconds = 0.0
        self._handles = engine_client.submit([decoder.request for decoder in decoders], self._receive)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(decoder.request.prompt) for decoder in self.decoders)

    @property
    def generated_tokens(self) -> int:
        return sum(decoder.generated_tokens for decoder in self.decoders)

    @property
    def lengths(self) -> list[Lengths]:
        return [Lengths(len(x.request.prompt), x.request.max_new_tokens, x.generated_tokens) for x in self.decoders]

    @property
    def timings(self) -> Timings:
        inference = self._last_token_time - self._submit_time - self._queued_seconds
        longest_reply = max(decoder.generated_tokens for decoder in self.decoders)
        return Timings(
            validation=self._submit_time - self._arrival_time,
            queue=self._queued_seconds,
            inference=inference,
            first_token=self._first_token_time - self._arrival_time,
            per_token=inference / max(1, longest_reply),
        )

    async def stream(self) -> AsyncIterator[list[Piece]]:
        """Yields the pieces as they arrive, a few at a time. Raises the error, if the request fails."""
        self._is_streamed = True
        while self._unfinished or self._pieces:
            if self._pieces:
                pieces = [self._pieces.popleft() for _ in range(min(len(self._pieces), _PIECES_AT_ONCE))]
                self._sending = True
                yield pieces
                self._sending = False
                if self._pieces:
                    await asyncio.sleep(0)
            else:
                self._changed.clear()
                await self._changed.wait()
        if self.error:
            raise self.error

    async def outputs(self) -> list[list[Piece]]:
        """Waits for the end, and returns the pieces of each sequence."""
        await self._changed.wait()
        if self.error:
            raise self.error
        outputs: list[list[Piece]] = [[] for _ in self.decoders]
        for piece in self._pieces:
            outputs[piece.index].append(piece)
        return outputs

    def fail(self, error: ApiError) -> None:
        """Cancels the sequences and ends the request with an error, unless it has already ended."""
        if self._unfinished:
            self.error = error
            self._unfinished = 0
            self._engine_client.cancel(self._handles)
            self._end()

    def _receive(self, update: Update) -> None:
        decoder = self.decoders[update.index]
        if not self._unfinished or decoder.finished:
            return
        try:
            self._check(update)
            self._add(decoder.push(update), update.queued_seconds)
        except Exception as error:  # the other requests' updates are waiting behind this one
            self.fail(ApiError.of(error))

    def _check(self, update: Update) -> None:
        """Raises if the request cannot go on."""
        if update.error:
            raise update.error
        if update.prompt and any(math.isnan(token.logprob or 0) for token in update.prompt):
            raise DeviceError("the logits are not finite (float16 can overflow: try bfloat16)")
        if self._sending and len(self._pieces) + len(update.tokens) > BACKLOG * len(self.decoders):
            self._pieces.clear()
            raise ApiError("incomplete_generation", "Incomplete generation: the client stopped reading")

    def _add(self, pieces: list[Piece], queued_seconds: float) -> None:
        self._last_token_time = time.monotonic()
        if not self._first_token_time:
            self._first_token_time = self._last_token_time
            self._queued_seconds = queued_seconds
        self._pieces += pieces
        if self._is_streamed:
            self._changed.set()
        if pieces[-1].finish_reason:
            self._engine_client.cancel([self._handles[pieces[-1].index]])  # after a stop string, it would run on
            self._unfinished -= 1
            if not self._unfinished:
                self._end()

    def _end(self) -> None:
        self._handles = []  # they lead back here, and the cycle would keep the prompts until a collection
        self._changed.set()
        self._on_end(self)
