"""What a server has just one of, however many processes speak HTTP: the engine, its health, and the metrics."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Listener, Request, Update
from optimum_tpu.engine.runner import StepReport
from optimum_tpu.errors import DeviceError
from optimum_tpu.server.metrics import Metrics, RequestEvent
from optimum_tpu.text.stream import REQUEST_ERRORS

logger = logging.getLogger(__name__)


class EngineClient(Protocol):
    """The way from an HTTP process to the engine. It is called on one event loop, and calls listeners there."""

    @property
    def failing(self) -> bool:
        """Whether no step has succeeded since the last one that failed."""

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has been in its current step."""

    def submit(self, requests: list[Request], listener: Listener) -> Sequence[Any]:
        """Queues the requests, and returns a handle for each. A cancelled one gets no last update."""

    def cancel(self, handles: Iterable[Any]) -> None: ...

    def probe(self) -> None:
        """Tries one token on an engine that has failed. An unhealthy server gets no request that would."""

    def record(self, event: RequestEvent) -> None: ...

    async def render_metrics(self) -> bytes: ...


class LocalEngineClient:
    """The client in the engine's own process. Updates cross from the engine's thread to the event loop once a step."""

    def __init__(self) -> None:
        self.failing = False
        self._metrics = Metrics()
        self._engine: Engine | None = None
        self._deliveries: deque[tuple[Listener, Update]] = deque()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._probing = False

    def open(self, engine: Engine) -> None:
        """Takes the engine, from any thread. Until then there are only metrics."""
        engine.on_step = self._after_step
        self._metrics.watch(engine)
        self._engine = engine

    @property
    def stalled_seconds(self) -> float:
        return self._engine.stalled_seconds if self._engine else 0.0

    def submit(self, requests: list[Request], listener: Listener) -> Sequence[Any]:
        assert self._engine
        self._loop = asyncio.get_running_loop()

        def enqueue(update: Update) -> None:
            if update.finish == "cancelled":
                return
            self._deliveries.append((listener, update))
            if update.error:  # a step that failed is not reported, so nothing else would wake the loop
                self._note_error(update.error)
                self._wake_loop()

        try:
            return self._engine.submit(requests, enqueue)
        except DeviceError as error:
            self._note_error(error)
            raise

    def cancel(self, handles: Iterable[Any]) -> None:
        if self._engine:
            self._engine.cancel(handles)

    def probe(self) -> None:
        if self._engine and self.failing and not self._probing:
            with suppress(DeviceError):
                new_tokens = 1 if self._engine.limits.has_head else 0
                self.submit([Request(prompt=[0], max_new_tokens=new_tokens)], self._end_probe)
                self._probing = True

    def record(self, event: RequestEvent) -> None:
        self._metrics.record(event)

    async def render_metrics(self) -> bytes:
        return self._metrics.render()

    def _end_probe(self, update: Update) -> None:
        self._probing = False

    def _note_error(self, error: Exception) -> None:
        if not self.failing and not isinstance(error, REQUEST_ERRORS):
            self.failing = True
            logger.error("The engine failed: %s", error)

    def _after_step(self, report: StepReport) -> None:
        self.failing = False
        self._metrics.record_step(report)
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
