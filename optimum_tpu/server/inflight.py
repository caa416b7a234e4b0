"""The jobs of one HTTP request while the engine runs them. Everything here happens on the event loop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from optimum_tpu.engine.request import Update
from optimum_tpu.errors import DeviceError
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Job, Piece, Writer
from optimum_tpu.server.relay import Relay

BACKLOG = 1024  # tokens of each job that may wait for a client whose connection is full


@dataclass(frozen=True)
class Timings:
    """In seconds. The first three follow one another."""

    validation: float
    queue: float
    inference: float
    first_token: float  # from arrival
    per_token: float

    @property
    def total(self) -> float:
        return self.validation + self.queue + self.inference


class Generation:
    """It runs at the engine's pace, whether or not anybody reads it. `on_end` is called once, when it is over."""

    def __init__(self, jobs: list[Job], relay: Relay, arrived: float, on_end: Callable[["Generation"], None]) -> None:
        self.jobs = jobs
        self.error: ApiError | None = None
        self._engine, self._on_end = relay.engine, on_end
        self._writers = [Writer(job) for job in jobs]
        self._running = len(jobs)
        self._pieces: list[Piece] = []
        self._news = asyncio.Event()
        self._sending = False
        self._arrived, self._submitted = arrived, time.monotonic()
        self._queued = self._first = self._last = 0.0
        self._handles = relay.submit([job.request for job in jobs], self._receive)

    @property
    def generated_tokens(self) -> list[int]:
        return [writer.tokens for writer in self._writers]

    @property
    def prompt_tokens(self) -> list[int]:
        return [len(job.request.prompt) for job in self.jobs]

    @property
    def timings(self) -> Timings:
        inference = self._last - self._submitted - self._queued
        per_token = inference / max(1, *self.generated_tokens)
        return Timings(self._submitted - self._arrived, self._queued, inference, self._first - self._arrived, per_token)

    async def stream(self) -> AsyncIterator[list[Piece]]:
        """Yields whatever has arrived since the last time."""
        while self._running or self._pieces:
            if self._pieces:
                pieces, self._pieces, self._sending = self._pieces, [], True
                yield pieces
                self._sending = False
            else:
                self._news.clear()
                await self._news.wait()
        if self.error:
            raise self.error

    async def outputs(self) -> list[list[Piece]]:
        outputs: list[list[Piece]] = [[] for _ in self.jobs]
        async for pieces in self.stream():
            for piece in pieces:
                outputs[piece.index].append(piece)
        return outputs

    def fail(self, error: ApiError) -> None:
        """Does nothing once it is over."""
        if self._running:
            self.error, self._running = error, 0
            self._engine.cancel(self._handles)
            self._end()

    def _receive(self, update: Update) -> None:
        if self._running and not self._writers[update.index].ended:
            try:
                self._write(update)
            except Exception as error:  # the other requests' updates are waiting behind this one
                self.fail(ApiError.of(error))

    def _write(self, update: Update) -> None:
        if update.error:
            raise update.error
        if update.prompt and any(math.isnan(token.logprob or 0) for token in update.prompt):
            raise DeviceError("the logits are not finite (float16 can overflow: try bfloat16)")
        if self._sending and len(self._pieces) >= BACKLOG * len(self.jobs):
            raise ApiError("incomplete_generation", "Incomplete generation: the client stopped reading")
        self._last = time.monotonic()
        if not self._first:
            self._first, self._queued = self._last, update.queued_seconds
        piece = self._writers[update.index].push(update)
        self._pieces.append(piece)
        self._news.set()
        if piece.ending:
            self._engine.cancel([self._handles[piece.index]])  # the engine knows nothing of stop strings
            self._running -= 1
            if not self._running:
                self._end()

    def _end(self) -> None:
        self._handles = []  # they lead back here, and the cycle would keep the prompts until a collection
        self._news.set()
        self._on_end(self)
