"""The one path that every request takes: admitted, prepared on a worker thread, generated, and counted."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeVar

from starlette.requests import Request

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.errors import OptimumTPUError
from optimum_tpu.server.engine_client import EngineClient
from optimum_tpu.server.errors import ApiError
from optimum_tpu.server.exchange import Exchange
from optimum_tpu.server.inflight import InflightRequest
from optimum_tpu.server.metrics import Arrived, Failed, Succeeded
from optimum_tpu.server.model import ServedModel
from optimum_tpu.server.settings import Settings

T = TypeVar("T")
ExchangeT = TypeVar("ExchangeT", bound=Exchange)
_WATCHDOG_SECONDS = 0.5
_LARGE_BODY_BYTES = 100_000  # about a tenth of a second of tokenizing
_has_large_body = ContextVar("has_large_body", default=False)  # of the current request
logger = logging.getLogger(__name__)


class Places(Protocol):
    """A semaphore of `max_concurrent_requests`, for the whole server."""

    def acquire(self, blocking: bool) -> bool: ...

    def release(self) -> None: ...


def shutdown_error() -> ApiError:
    """Returns the error of a request that has outlasted the grace period."""
    return ApiError("incomplete_generation", "Incomplete generation: the server is shutting down")


class Service:
    """Admits the requests of one HTTP process, and sees each through to its end."""

    def __init__(self, settings: Settings, engine_client: EngineClient, places: Places) -> None:
        self.settings = settings
        self.engine_client = engine_client
        self._places = places
        self._model: ServedModel | None = None
        self._workers = ThreadPoolExecutor(settings.validation_workers, "optimum-tpu worker")
        # Large bodies have workers of their own, so that a small request never waits behind them.
        self._large_body_workers = ThreadPoolExecutor(ceil_div(settings.validation_workers, 2), "optimum-tpu worker")
        self._has_given_up = False
        # By the task that the HTTP server gives each request. A value is None until the request reaches the engine.
        self._admitted: dict[asyncio.Task, InflightRequest | None] = {}

    def open(self, model: ServedModel) -> None:
        """Starts to serve the model. Requests are refused until this is called, from any thread."""
        self._model = model

    def usable_model(self) -> ServedModel:
        """Returns the model. Raises while it loads, and when the engine has stalled."""
        if self._model is None:
            raise ApiError("healthcheck", "unhealthy: the model is still loading and compiling")
        seconds = self.engine_client.stalled_seconds
        if seconds > self.settings.stall_timeout:
            raise ApiError("healthcheck", f"unhealthy: the engine has been in one step for {seconds:.0f} s")
        return self._model

    def check_health(self) -> None:
        """Raises unless the model is usable, and when the engine has failed."""
        self.usable_model()
        if self.engine_client.failing:
            raise ApiError("healthcheck", "unhealthy: the engine's last step failed")

    async def run_in_worker(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function off the event loop. It is dropped if the client leaves before a worker is free."""
        workers = self._large_body_workers if _has_large_body.get() else self._workers
        try:
            return await asyncio.get_running_loop().run_in_executor(workers, function, *arguments)
        except OptimumTPUError as error:
            raise ApiError.of(error) from None

    def admit(self) -> asyncio.Task:
        """Takes one of the places for the current request, until its generation or its task ends."""
        task = asyncio.current_task()
        assert task
        if task not in self._admitted:
            if not self._places.acquire(blocking=False):
                raise ApiError("overloaded", "Model is overloaded")
            self._admitted[task] = None
            task.add_done_callback(self._on_task_done)
        return task

    def admit_body(self, size: int, asks_for_generation: bool) -> None:
        """Admits the current request before its body of `size` bytes is parsed, so that no more of them can wait."""
        _has_large_body.set(size > _LARGE_BODY_BYTES)
        try:
            self.admit()
        except ApiError as error:
            if asks_for_generation:
                self.record_refusal(error)
            raise

    async def start(self, prepare: Callable[[ServedModel], ExchangeT]) -> tuple[ExchangeT, InflightRequest]:
        """Admits a request, calls `prepare` on a worker thread, and submits the sequences that come of it."""
        arrival_time = time.monotonic()
        self.engine_client.record(Arrived())
        try:
            model = self.usable_model()
            task = self.admit()
            exchange = await self.run_in_worker(prepare, model)
            if self._has_given_up:
                raise shutdown_error()
            on_end = partial(self._on_request_end, task)
            inflight = InflightRequest(exchange.decoders, self.engine_client, arrival_time, on_end)
        except asyncio.CancelledError:
            self._record_failure("dropped")
            raise
        except (ApiError, OptimumTPUError) as error:
            refusal = ApiError.of(error)
            self._record_failure(refusal.kind)
            raise refusal from None
        self._admitted[task] = inflight
        return exchange, inflight

    def record_refusal(self, error: ApiError) -> None:
        """Counts a request for generation that was refused before it reached `start`."""
        self.engine_client.record(Arrived())
        self._record_failure(error.kind)

    async def watchdog(self) -> None:
        """Fails the requests of a stalled engine, which cannot do so itself, and probes a failed one. It never ends."""
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            try:
                self.usable_model()
                self.engine_client.probe()
            except ApiError as error:
                self._fail_all(ApiError.during_generation(error))

    def give_up(self) -> None:
        """Ends all generation with an error, since the grace period is over."""
        self._has_given_up = True
        self._fail_all(shutdown_error())

    def _fail_all(self, error: ApiError) -> None:
        for inflight in list(self._admitted.values()):
            if inflight:
                inflight.fail(error)

    def _free_place(self, task: asyncio.Task) -> InflightRequest | None:
        """Gives up the task's place if it still has one, and returns the request that it had under way."""
        if task in self._admitted:
            self._places.release()
        return self._admitted.pop(task, None)

    def _on_task_done(self, task: asyncio.Task) -> None:
        if inflight := self._free_place(task):
            inflight.fail(ApiError("incomplete_generation", "Incomplete generation: the client hung up"))

    def _on_request_end(self, task: asyncio.Task, inflight: InflightRequest) -> None:
        self._free_place(task)
        if inflight.error:
            self._record_failure("dropped" if task.done() else inflight.error.kind)
            return
        self.engine_client.record(Succeeded(inflight.timings, inflight.lengths))
        seconds = inflight.timings.total
        logger.info("Served %d + %d tokens in %.3f s", inflight.prompt_tokens, inflight.generated_tokens, seconds)

    def _record_failure(self, kind: str) -> None:
        """Counts a failure and logs its kind. Its message is not logged, since it may quote the request."""
        self.engine_client.record(Failed(kind))
        logger.info("A request failed: %s", kind)


def service_of(request: Request) -> Service:
    return request.app.state.service
