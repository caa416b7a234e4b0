"""Keeps the engine fed with a job's rows, and collects their outcomes on the caller's thread."""

import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from queue import SimpleQueue

from optimum_tpu.batch.feeder import Fed, Feeder, InputEnded, RowReady, RowRefused
from optimum_tpu.batch.fields import UnusedFields
from optimum_tpu.batch.outcomes import Outcome
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.tasks import Task
from optimum_tpu.engine.request import Update
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.waiting import next_item
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.text.model import TextModel
from optimum_tpu.text.stream import REQUEST_ERRORS


@dataclass(frozen=True)
class _RunningRow:
    outcome: Outcome  # with no answer yet
    task: Task
    updates: list[Update] = field(default_factory=list)  # the engine's thread gathers them here


@dataclass(frozen=True)
class _RowAdvanced:
    """From the engine's thread: a row's next updates."""

    row: _RunningRow
    updates: list[Update]


class Runner:
    """Runs one stream of rows, once."""

    def __init__(self, model: TextModel, settings: Settings, unused: UnusedFields) -> None:
        self._engine = model.engine
        self._feeder = Feeder(model, settings, unused, self._on_fed)
        self._messages: SimpleQueue[_RowAdvanced | RowRefused | InputEnded] = SimpleQueue()
        self._lock = threading.Lock()  # guards the two below
        self._handles: dict[int, list[Sequence]] = {}  # by position, for the rows that have no outcome yet
        self._closed = False

    def run(self, records: Iterable[tuple[int, Record]]) -> Generator[Outcome, None, None]:
        """Yields an outcome for each (position, record) as it finishes. Closing it cancels the rows under way."""
        self._feeder.start(records)
        try:
            for outcome in self._collect():
                self._feeder.make_room()
                yield outcome
        finally:
            with self._lock:
                self._closed = True
                self._engine.cancel(chain.from_iterable(self._handles.values()))
            self._feeder.close()

    def _on_fed(self, message: Fed) -> None:
        """Submits a row that is ready, on the feeder's thread."""
        if not isinstance(message, RowReady):
            self._messages.put(message)
            return
        listener = partial(self._on_update, _RunningRow(message.outcome, message.task))
        with self._lock:
            if not self._closed:
                self._handles[message.outcome.position] = self._engine.submit(message.task.requests, listener)

    def _on_update(self, row: _RunningRow, update: Update) -> None:
        """Gathers a row's updates, on the engine's thread. To wake the collector for each would slow the steps."""
        row.updates.append(update)
        if update.finish or row.task.needs_each_update:
            self._messages.put(_RowAdvanced(row, row.updates.copy()))
            row.updates.clear()

    def _collect(self) -> Iterator[Outcome]:
        """Yields the outcomes. If the feeder failed, raises its error after those of the rows that it had read."""
        end: InputEnded | None = None
        while end is None or self._handles:
            message = next_item(self._messages)
            if isinstance(message, InputEnded):
                end = message
            elif isinstance(message, RowRefused):
                yield message.outcome
            elif outcome := self._advance(message.row, message.updates):
                yield outcome
        if end.error:
            raise end.error

    def _advance(self, row: _RunningRow, updates: list[Update]) -> Outcome | None:
        """Gives a row its updates, and cancels the requests that it has done with. Returns its outcome, if any."""
        position = row.outcome.position
        with self._lock:
            handles = self._handles.get(position)
        if handles is None:  # it ran on past a stop string
            return None
        outcome = _outcome(row, updates)
        with self._lock:
            if outcome:
                self._engine.cancel(self._handles.pop(position))
            elif ended := [handle for index, handle in enumerate(handles) if row.task.has_ended(index)]:
                self._engine.cancel(ended)
        return outcome


def _outcome(row: _RunningRow, updates: list[Update]) -> Outcome | None:
    """Returns the row's outcome, if it has one after these updates."""
    for update in updates:
        if row.task.has_ended(update.index):
            continue
        if isinstance(update.error, REQUEST_ERRORS):  # the row would meet it again on every run
            return replace(row.outcome, problem=str(update.error))
        if update.error:  # not the row's fault, so it must not be recorded: the next run tries it again
            raise DeviceError(f"the engine failed, so the job stopped: {update.error}") from update.error
        try:
            answer = row.task.take(update)
        except InvalidInputError as error:
            return replace(row.outcome, problem=str(error))
        if answer:
            return replace(row.outcome, answer=answer)
    return None
