"""Keeps the engine fed. A thread reads and tokenizes a bounded number of rows ahead; the caller's collects results."""

import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.rows import read_id, read_row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.tasks import Generation, Scoring
from optimum_tpu.engine.request import NoTokenError, Update
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.loading.load import Loaded
from optimum_tpu.text.tokenizer import Tokenizer

Result = dict[str, Any]  # a line of the output
_BATCHES_AHEAD = 4  # short rows can all end in one step, while two more steps are under way


@dataclass(frozen=True)
class _Running:
    label: Result  # `id` and `row`
    place: str
    task: Generation | Scoring
    updates: list[Update] = field(default_factory=list)  # the engine's thread gathers them here


def _failure(label: Result, place: str, error: Exception) -> Result:
    return {**label, "error": f"{place}: {error}"}


class Runner:
    """Runs one stream of rows, once."""

    def __init__(self, loaded: Loaded, tokenizer: Tokenizer, settings: Settings) -> None:
        self._loaded, self._tokenizer, self._settings = loaded, tokenizer, settings
        self._room = threading.Semaphore(_BATCHES_AHEAD * loaded.engine.limits.max_batch_size)
        # Updates of a row, the result of a bad row, or, last of all from the reader, its error or None.
        self._news: SimpleQueue[tuple[_Running, list[Update]] | Result | BaseException | None] = SimpleQueue()
        self._lock = threading.Lock()  # guards the two below
        self._handles: dict[int, list[Sequence]] = {}  # by position, for the rows that have no result yet
        self._closed = False

    def run(self, records: Iterable[tuple[int, Record]]) -> Generator[Result, None, None]:
        """Yields a result for each (position, record) as it finishes. Closing it cancels the rows under way."""
        reader = threading.Thread(target=self._read, args=(records,), name="optimum-tpu reader", daemon=True)
        reader.start()
        try:
            for result in self._collect():
                self._room.release()
                yield result
        finally:
            with self._lock:
                self._closed = True
                self._loaded.engine.cancel(handle for handles in self._handles.values() for handle in handles)
            self._room.release()
            reader.join(1)  # no longer: the caller's own iterator may be waiting for a row that never comes

    def _read(self, records: Iterable[tuple[int, Record]]) -> None:
        try:
            for position, record in records:
                self._room.acquire()
                if self._closed:
                    return
                label = {"id": read_id(record, position), "row": position}
                try:
                    self._submit(_Running(label, record.place, self._task(record, position)))
                except InvalidInputError as error:
                    self._news.put(_failure(label, record.place, error))
            self._news.put(None)
        except BaseException as error:
            self._news.put(error)

    def _task(self, record: Record, position: int) -> Generation | Scoring:
        row = read_row(record, self._settings)
        if self._settings.score:
            return Scoring(row, self._tokenizer)
        return Generation(row, position, self._settings, self._loaded, self._tokenizer)

    def _submit(self, running: _Running) -> None:
        with self._lock:
            if not self._closed:
                handles = self._loaded.engine.submit([running.task.request], partial(self._hear, running))
                self._handles[running.label["row"]] = handles

    def _hear(self, running: _Running, update: Update) -> None:
        """On the engine's thread. To wake the collector for every token would take time from the step loop."""
        running.updates.append(update)
        if update.finish or running.task.watches:
            self._news.put((running, running.updates.copy()))
            running.updates.clear()

    def _collect(self) -> Iterator[Result]:
        reading, failure = True, None
        while reading or self._handles:
            news = self._news.get()
            if isinstance(news, dict):
                yield news
            elif not isinstance(news, tuple):
                reading, failure = False, news
            elif result := self._advance(*news):
                yield result
        if failure:
            raise failure

    def _advance(self, running: _Running, updates: list[Update]) -> Result | None:
        with self._lock:
            if running.label["row"] not in self._handles:  # it ran on past a stop string
                return None
        if result := self._result(running, updates):
            with self._lock:
                self._loaded.engine.cancel(self._handles.pop(running.label["row"]))
        return result

    def _result(self, running: _Running, updates: list[Update]) -> Result | None:
        for update in updates:
            if isinstance(update.error, NoTokenError):  # the row would meet it again on every run
                return _failure(running.label, running.place, update.error)
            if update.error:  # not the row's fault, so it must not be recorded: the next run tries it again
                raise DeviceError(f"the engine failed, so the job stopped: {update.error}") from update.error
            try:
                if result := running.task.take(update):
                    return running.label | result
            except InvalidInputError as error:
                return _failure(running.label, running.place, error)
        return None
