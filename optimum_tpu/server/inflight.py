"""Requests while the engine runs them: their updates cross from its thread to the event loop, and become text."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from optimum_tpu.engine.engine import Engine, StepReport
from optimum_tpu.engine.request import Listener, Request, Update
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.errors import DeviceError
from optimum_tpu.server.errors import ApiError
from optimum_tpu.text.stream import REQUEST_ERRORS, Piece, ReplyDecoder

BACKLOG = 1024  # tokens of each sequence that may wait for a client whose connection is full
logger = logging.getLogger(__name__)


class _Delivery(NamedTuple):
    """An update on its way to the event loop."""

    listener: Listener
    update: Update


class EngineClient:
    """The engine as the event loop sees it. It also knows whether the engine is well."""

    def __init__(self, engine: Engine, on_step: Callable[[StepReport], None]) -> None:
        self.failing = False  # no step has succeeded since the last one that failed
        self._engine = engine
        self._on_step = on_step
        self._deliveries: deque[_Delivery] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._probing = False
        engine.on_step = self._after_step

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has been in its current step."""
        return self._engine.stats().stalled_seconds

    def submit(self, requests: Iterable[Request], listener: Listener) -> list[Sequence]:
        """Queues the requests, and returns their handles. `listener` is called on the running event loop."""
        self._loop = asyncio.get_running_loop()

        def enqueue(update: Update) -> None:
            if update.finish == "cancelled":
                return
            self._deliveries.append(_Delivery(listener, update))
            if update.error:  # a step that failed is not reported, so nothing else would wake the loop
                self._note_error(update.error)
                self._wake_loop()

        try:
            return self._engine.submit(requests, enqueue)
        except DeviceError as error:
            self._note_error(error)
            raise

    def cancel(self, handles: Iterable[Sequence]) -> None:
        self._engine.cancel(handles)

    def probe(self) -> None:
        """Tries one token on an engine that has failed. An unhealthy server gets no request that would."""
        if self.failing and not self._probing:
            with suppress(DeviceError):
                self.submit([Request(prompt=[0], max_new_tokens=1)], self._end_probe)
                self._probing = True

    def _end_probe(self, update: Update) -> None:
        self._probing = False

    def _note_error(self, error: Exception) -> None:
        if not self.failing and not isinstance(error, REQUEST_ERRORS):
            self.failing = True
            logger.error("The engine failed: %s", error)

    def _after_step(self, report: StepReport) -> None:
        self.failing = False
        self._on_step(report)
        self._wake_loop()

    def _wake_loop(self) -> None:
        """Has the loop deliver the updates. It is done once a step, since it costs the engine the interpreter lock."""
        if self._deliveries and self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        for _ in range(len(self._deliveries)):
            listener, update = self._deliveries.popleft()
            listener(update)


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


class InflightRequest:
    """The sequences of one HTTP request. Everything here happens on the event loop.

    They run at the engine's pace, whether or not anybody reads them. `on_end` is called once, when all have ended.
    """

    def __init__(
        self,
        decoders: list[ReplyDecoder],
        engine: EngineClient,
        arrival_time: float,
        on_end: Callable[["InflightRequest"], None],
    ) -> None:
        self.decoders = decoders
        self.error: ApiError | None = None
        self._engine = engine
        self._on_end = on_end
        self._unfinished = len(decoders)
        self._pieces: list[Piece] = []  # those that nobody has read yet
        self._changed = asyncio.Event()
        self._is_streamed = False  # a reader of the whole reply need not wake before its end
        self._sending = False  # the reader is busy with earlier pieces

        self._arrival_time = arrival_time
        self._submit_time = time.monotonic()
        self._first_token_time = 0.0
        self._last_token_time = 0.0
        self._queued_seconds = 0.0
        self._handles = engine.submit([decoder.request for decoder in decoders], self._receive)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(decoder.request.prompt) for decoder in self.decoders)

    @property
    def generated_tokens(self) -> int:
        return sum(decoder.generated_tokens for decoder in self.decoders)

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
        """Yields the pieces that have arrived since the last time. Raises the error, if the request fails."""
        self._is_streamed = True
        while self._unfinished or self._pieces:
            if self._pieces:
                pieces = self._pieces
                self._pieces = []
                self._sending = True
                yield pieces
                self._sending = False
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
            self._engine.cancel(self._handles)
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
        if self._sending and len(self._pieces) >= BACKLOG * len(self.decoders):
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
            self._engine.cancel([self._handles[pieces[-1].index]])  # after a stop string, it would run on
            self._unfinished -= 1
            if not self._unfinished:
                self._end()

    def _end(self) -> None:
        self._handles = []  # they lead back here, and the cycle would keep the prompts until a collection
        self._changed.set()
        self._on_end(self)
