"""In the engine's process: does for one front end what it asks of the engine, and sends it its updates."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from optimum_tpu.engine.request import Request, Update
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.server.engine_client import LocalEngineClient
from optimum_tpu.server.split.channel import Channel
from optimum_tpu.server.split.messages import Cancel, MetricsText, News, Opened, RenderMetrics, Submit, ToEngine
from optimum_tpu.text.grammar import Grammar, GrammarDefinition


class FrontEndHandler:
    """Handles the messages of one front end."""

    def __init__(
        self,
        channel: Channel[Any, ToEngine],
        engine_client: LocalEngineClient,
        compile_grammar: Callable[[GrammarDefinition], Grammar],
    ) -> None:
        self.channel = channel
        self._engine_client = engine_client
        self._compile_grammar = compile_grammar
        self._handles: dict[int, Any] = {}  # of each sequence under way; None while its grammar compiles
        self._updates: list[tuple[int, Update]] = []
        self._compiling: set[asyncio.Task] = set()

    async def run(self, opened: threading.Event) -> None:
        """Returns when the front end has ended, and cancels what it has left behind."""
        async for message in self.channel.messages():
            match message:
                case Submit(numbers, requests):
                    self._accept(numbers, requests)
                case Cancel(numbers):
                    self._cancel(numbers)
                case RenderMetrics():
                    self.channel.send(MetricsText(await self._engine_client.render_metrics()))
                case Opened():
                    opened.set()
                case event:
                    self._engine_client.record(event)
        self._cancel(list(self._handles))
        self.channel.close()

    def send_news(self) -> None:
        self.channel.send(News(self._updates, self._engine_client.failing, self._engine_client.stalled_seconds))
        self._updates = []

    def _accept(self, numbers: range, requests: list[Request]) -> None:
        self._handles |= dict.fromkeys(numbers)
        if any(request.constraint for request in requests):
            task = asyncio.create_task(self._submit_with_grammars(numbers, requests))
            self._compiling.add(task)  # the loop itself keeps no task alive
            task.add_done_callback(self._compiling.remove)
        else:
            self._submit(numbers, requests)

    async def _submit_with_grammars(self, numbers: range, requests: list[Request]) -> None:
        try:
            self._submit(numbers, await asyncio.to_thread(self._with_grammars, requests))
        except Exception as error:
            self._fail(numbers, error)

    def _with_grammars(self, requests: list[Request]) -> list[Request]:
        """Compiles the definitions that have arrived in place of grammars, each once."""
        compiled: Callable[[Any], Grammar] = cache(self._compile_grammar)
        return [replace(x, constraint=compiled(x.constraint).copy()) if x.constraint else x for x in requests]

    def _submit(self, numbers: range, requests: list[Request]) -> None:
        try:
            handles = self._engine_client.submit(requests, partial(self._queue_update, numbers))
        except (DeviceError, InvalidInputError) as error:
            self._fail(numbers, error)
            return
        for number, handle in zip(numbers, handles):
            if number in self._handles:
                self._handles[number] = handle
            else:  # it was cancelled while its grammar compiled
                self._engine_client.cancel([handle])

    def _cancel(self, numbers: list[int]) -> None:
        handles = [self._handles.pop(number, None) for number in numbers]
        self._engine_client.cancel([handle for handle in handles if handle])

    def _fail(self, numbers: range, error: Exception) -> None:
        for index in range(len(numbers)):
            self._queue_update(numbers, Update(index, finish="error", error=error))

    def _queue_update(self, numbers: range, update: Update) -> None:
        number = numbers[update.index]
        if update.finish:
            self._handles.pop(number, None)
        if update.error and not isinstance(update.error, InvalidInputError):
            update.error = DeviceError(str(update.error))  # a library's own error may not survive pickling
        if not self._updates:
            asyncio.get_running_loop().call_soon(self.send_news)
        self._updates.append((number, update))
