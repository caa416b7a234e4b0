"""The one path that every request takes: admitted, prepared on a worker thread, generated, and counted."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Exchange
from optimum_tpu.server.inflight import Generation
from optimum_tpu.server.metrics import Metrics
from optimum_tpu.server.relay import Relay
from optimum_tpu.server.settings import Settings
from optimum_tpu.text.model import Model

T = TypeVar("T")
E = TypeVar("E", bound=Exchange)
_WATCH_SECONDS = 0.5
logger = logging.getLogger(__name__)


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self._serving: tuple[Model, Relay] | None = None
        self._workers = ThreadPoolExecutor(settings.validation_workers, "optimum-tpu worker")
        self._admitted: dict[asyncio.Task, Generation | None] = {}  # the server gives each request a task

    def open(self, model: Model) -> None:
        """Requests are refused until this is called, from any thread."""
        self.metrics.watch(model.engine)
        self._serving = model, Relay(model.engine, self.metrics.step)

    @property
    def model(self) -> Model:
        return self._usable()[0]

    def check_health(self) -> None:
        if self._usable()[1].failing:
            raise ApiError("healthcheck", "unhealthy: the engine's last step failed")

    async def work(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs it off the event loop."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)
        except OptimumTPUError as error:
            raise ApiError.of(error) from None

    def admit(self) -> asyncio.Task:
        """Takes one of the places for the current request, until its generation or its task ends."""
        if len(self._admitted) >= self.settings.max_concurrent_requests:
            raise ApiError("overloaded", "Model is overloaded")
        task = asyncio.current_task()
        assert task
        self._admitted[task] = None
        task.add_done_callback(self._leave)
        return task

    async def start(self, prepare: Callable[[Model], E]) -> tuple[E, Generation]:
        arrived = time.monotonic()
        self.metrics.requests.inc()
        try:
            model, relay = self._usable()
            task = self.admit()
            exchange = await self.work(prepare, model)
            self._admitted[task] = generation = Generation(exchange.jobs, relay, arrived, partial(self._ended, task))
        except asyncio.CancelledError:
            self.count_failure("dropped")
            raise
        except (ApiError, OptimumTPUError) as error:
            self.count_failure(ApiError.of(error).kind)
            raise ApiError.of(error) from None
        return exchange, generation

    def count_failure(self, kind: str) -> None:
        """Only the kind is logged: a message may quote the request."""
        self.metrics.failures.labels(kind).inc()
        logger.info("A request failed: %s", kind)

    async def watch(self) -> None:
        """Runs as long as the server does. A stalled engine cannot fail its own requests."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            try:
                self._usable()[1].probe()
            except ApiError as error:
                for generation in filter(None, list(self._admitted.values())):
                    generation.fail(ApiError.of(RuntimeError(str(error))))

    def _usable(self) -> tuple[Model, Relay]:
        if self._serving is None:
            raise ApiError("healthcheck", "unhealthy: the model is still loading and compiling")
        if (seconds := self._serving[0].engine.stats().stalled_seconds) > self.settings.stall_timeout:
            raise ApiError("healthcheck", f"unhealthy: the engine has been in one step for {seconds:.0f} s")
        return self._serving

    def _leave(self, task: asyncio.Task) -> None:
        if generation := self._admitted.pop(task, None):
            generation.fail(ApiError("incomplete_generation", "Incomplete generation: the client hung up"))

    def _ended(self, task: asyncio.Task, generation: Generation) -> None:
        self._admitted.pop(task, None)
        if generation.error:
            return self.count_failure("dropped" if task.done() else generation.error.kind)
        self.metrics.success(generation)
        counts = sum(generation.prompt_tokens), sum(generation.generated_tokens)
        logger.info("Served %d + %d tokens in %.3f s", *counts, generation.timings.total)
