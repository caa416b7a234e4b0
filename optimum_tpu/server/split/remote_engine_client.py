"""A front end's way to the engine, which is in another process."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable

from optimum_tpu.engine.request import Listener, Request, Update
from optimum_tpu.errors import DeviceError
from optimum_tpu.server.metrics import RequestEvent
from optimum_tpu.server.split.channel import Channel
from optimum_tpu.server.split.messages import HEARTBEAT_SECONDS, Cancel, MetricsText, News, RenderMetrics, Submit

_ENGINE_IS_GONE = "the engine's process has ended"


class RemoteEngineClient:
    def __init__(self, channel: Channel) -> None:
        self.failing = False
        self.engine_has_exited = False
        self._channel = channel
        self._submitted = 0
        self._listeners: dict[int, tuple[Listener, int]] = {}  # of each sequence under way, with its index
        self._awaited_metrics: deque[asyncio.Future[bytes]] = deque()
        self._stalled_seconds = 0.0
        self._last_news = time.monotonic()

    @property
    def stalled_seconds(self) -> float:
        """How long the engine has been in its current step, or its process has been silent."""
        return self._stalled_seconds + max(0, time.monotonic() - self._last_news - HEARTBEAT_SECONDS)

    def submit(self, requests: list[Request], listener: Listener) -> range:
        if self.engine_has_exited:
            raise DeviceError(_ENGINE_IS_GONE)
        numbers = range(self._submitted, self._submitted + len(requests))
        self._submitted = numbers.stop
        self._listeners |= {number: (listener, index) for index, number in enumerate(numbers)}
        self._channel.send(Submit(numbers, requests))
        return numbers

    def cancel(self, handles: Iterable[int]) -> None:
        if numbers := [number for number in handles if self._listeners.pop(number, None)]:
            self._channel.send(Cancel(numbers))

    def probe(self) -> None:
        """Does nothing: the engine's process probes for all."""

    def record(self, event: RequestEvent) -> None:
        self._channel.send(event)

    async def render_metrics(self) -> bytes:
        if self.engine_has_exited:
            return b""
        answer = asyncio.get_running_loop().create_future()
        self._awaited_metrics.append(answer)
        self._channel.send(RenderMetrics())
        return await asyncio.shield(answer)  # a client that hangs up must not cancel what is yet to be answered

    def take_news(self, news: News) -> None:
        self.failing = news.failing
        self._stalled_seconds = news.stalled_seconds
        self._last_news = time.monotonic()
        for number, update in news.updates:
            if number not in self._listeners:  # it was cancelled
                continue
            listener, _ = self._listeners[number]
            if update.finish:
                del self._listeners[number]
            listener(update)

    def take_metrics(self, answer: MetricsText) -> None:
        self._awaited_metrics.popleft().set_result(answer.text)

    def note_engine_exit(self) -> None:
        """Fails all that is under way, since the engine's process has ended."""
        self.engine_has_exited = True
        error = DeviceError(_ENGINE_IS_GONE)
        updates = [
            (number, Update(index, finish="error", error=error)) for number, (_, index) in self._listeners.items()
        ]
        self.take_news(News(updates, failing=True, stalled_seconds=0))
        while self._awaited_metrics:
            self.take_metrics(MetricsText(b""))
