"""Keeps the engine fed. A thread reads and tokenizes a bounded number of rows ahead; the caller's collects results."""

import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from optimum_tpu.batch.output import Result
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.rows import RowId, read_id, read_row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.tasks import Task, make_task
from optimum_tpu.engine.request import Update
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.waiting import next_item
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.text.model import INTERRUPT_SECONDS, TextModel
from optimum_tpu.text.schemas import Json
from optimum_tpu.text.stream import REQUEST_ERRORS

_BATCHES_AHEAD = 4  # short rows can all end in one step, while two more steps are under way


@dataclass(frozen=True)
class _Label:
    """Says which row a result belongs to."""

    id: RowId
    position: int
    place: str  # the file and the line

    def result(self, fields: Json) -> Result:
        return {"id": self.id, "row": self.position, **fields}

    def failure(self, error: Exception) -> Result:
        return self.result({"error": f"{self.place}: {error}"})


@dataclass(frozen=True)
class _RunningRow:
    label: _Label
    task: Task
    updates: list[Update] = field(default_factory=list)  # the engine's thread gathers them here


@dataclass(frozen=True)
class _RowAdvanced:
    """From the engine's thread: a row's next updates."""

    row: _RunningRow
    updates: list[Update]


@dataclass(frozen=True)
class _RowRefused:
    """From the reader: a row that never reached the engine."""

    result: Result


@dataclass(frozen=True)
class _InputEnded:
    """The reader's last message."""

    error: BaseException | None = None


class Runner:
    """Runs one stream of rows, once."""

    def __init__(self, model: TextModel, settings: Settings) -> None:
        self._model = model
        self._engine = model.engine
        self._settings = settings
        self._read_ahead = threading.Semaphore(_BATCHES_AHEAD * model.limits.max_batch_size)
        self._messages: SimpleQueue[_RowAdvanced | _RowRefused | _InputEnded] = SimpleQueue()
        self._lock = threading.Lock()  # guards the two below
        self._handles: dict[int, Sequence] = {}  # by position, for the rows that have no result yet
        self._closed = False

    def run(self, records: Iterable[tuple[int, Record]]) -> Generator[Result, None, None]:
        """Yields a result for each (position, record) as it finishes. Closing it cancels the rows under way."""
        reader = threading.Thread(target=self._read, args=(records,), name="optimum-tpu reader", daemon=True)
        reader.start()
        try:
            for result in self._collect():
                self._read_ahead.release()
                yield result
        finally:
            with self._lock:
                self._closed = True
                self._engine.cancel(self._handles.values())
            self._read_ahead.release()
            reader.join(INTERRUPT_SECONDS)  # the caller's own iterator may be waiting for a row that never comes

    def _read(self, records: Iterable[tuple[int, Record]]) -> None:
        """Submits each record, on the reader's thread."""
        try:
            for position, record in records:
                self._read_ahead.acquire()
                if self._closed:
                    return
                self._submit(position, record)
        except BaseException as error:
            self._messages.put(_InputEnded(error))
        else:
            self._messages.put(_InputEnded())

    def _submit(self, position: int, record: Record) -> None:
        label = _Label(read_id(record, position), position, record.place)
        try:
            task = make_task(read_row(record, self._settings), position, self._settings, self._model)
        except InvalidInputError as error:
            self._messages.put(_RowRefused(label.failure(error)))
            return
        listener = partial(self._on_update, _RunningRow(label, task))
        with self._lock:
            if not self._closed:
                (self._handles[position],) = self._engine.submit([task.request], listener)

    def _on_update(self, row: _RunningRow, update: Update) -> None:
        """Gathers a row's updates, on the engine's thread. To wake the collector for each would slow the steps."""
        row.updates.append(update)
        if update.finish or row.task.needs_each_update:
            self._messages.put(_RowAdvanced(row, row.updates.copy()))
            row.updates.clear()

    def _collect(self) -> Iterator[Result]:
        """Yields the results. If the reader failed, raises its error after those of the rows that it had read."""
        end: _InputEnded | None = None
        while end is None or self._handles:
            message = next_item(self._messages)
            if isinstance(message, _InputEnded):
                end = message
            elif isinstance(message, _RowRefused):
                yield message.result
            elif result := self._advance(message.row, message.updates):
                yield result
        if end.error:
            raise end.error

    def _advance(self, row: _RunningRow, updates: list[Update]) -> Result | None:
        """Gives a row its updates. If they end it, cancels its request and returns its result."""
        position = row.label.position
        with self._lock:
            if position not in self._handles:  # it ran on past a stop string
                return None
        result = _result(row, updates)
        if result:
            with self._lock:
                self._engine.cancel([self._handles.pop(position)])
        return result


def _result(row: _RunningRow, updates: list[Update]) -> Result | None:
    """Returns the row's result, if it has one after these updates."""
    for update in updates:
        if isinstance(update.error, REQUEST_ERRORS):  # the row would meet it again on every run
            return row.label.failure(update.error)
        if update.error:  # not the row's fault, so it must not be recorded: the next run tries it again
            raise DeviceError(f"the engine failed, so the job stopped: {update.error}") from update.error
        try:
            fields = row.task.take(update)
        except InvalidInputError as error:
            return row.label.failure(error)
        if fields:
            return row.label.result(fields)
    return None
