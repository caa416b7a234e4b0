"""Turns records into tasks ahead of the engine. One thread reads rows and writes prompts, and another encodes them.

To encode a prompt takes longer than an accelerator needs to run it. So the second thread gathers many prompts, and the
tokenizer spreads them over the cores. To wake those for a few would cost the engine's thread more than it saves.
While the engine has room for more rows, the gathering ends as soon as the input pauses.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from queue import Empty, SimpleQueue

from optimum_tpu.batch.fields import UnusedFields
from optimum_tpu.batch.outcomes import Outcome
from optimum_tpu.batch.readers.records import Record
from optimum_tpu.batch.rows import Row, read_id, read_kept, read_row
from optimum_tpu.batch.settings import Settings
from optimum_tpu.batch.tasks import Task, TaskMaker, UnencodedTask
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.text.model import INTERRUPT_SECONDS, TextModel

_BATCHES_AHEAD = 4  # short rows can all end in one step, while two more steps are under way
_ROWS_ENCODED_AT_ONCE = 64
_GATHERING_SECONDS = 0.1  # at most, for all the rows that are encoded at once
_PAUSE_SECONDS = 0.005  # an input that gives no row for so long may be waiting for the result of the last


@dataclass(frozen=True)
class RowReady:
    outcome: Outcome  # with no answer yet
    task: Task


@dataclass(frozen=True)
class RowRefused:
    outcome: Outcome


@dataclass(frozen=True)
class InputEnded:
    """The last message."""

    error: BaseException | None = None


@dataclass(frozen=True)
class _RowRead:
    outcome: Outcome
    task: UnencodedTask


Fed = RowReady | RowRefused | InputEnded
_Unencoded = _RowRead | RowRefused | InputEnded


class Feeder:
    """Calls `deliver` for each row, in order and on a thread of its own. It stays a bounded number of rows ahead."""

    def __init__(
        self, model: TextModel, settings: Settings, unused: UnusedFields, deliver: Callable[[Fed], None]
    ) -> None:
        self._tokenizer = model.tokenizer
        self._tasks = TaskMaker(model, settings)
        self._settings = settings
        self._unused = unused
        self._deliver = deliver
        self._batch_size = model.limits.max_batch_size
        self._read_ahead = threading.Semaphore(_BATCHES_AHEAD * self._batch_size)
        self._rows_at_once = min(_ROWS_ENCODED_AT_ONCE, self._batch_size)
        self._delivered_rows = 0  # each of these two is written by one thread only
        self._ended_rows = 0
        self._waiting: SimpleQueue[_Unencoded] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def start(self, records: Iterable[tuple[int, Record]]) -> None:
        self._threads = [
            threading.Thread(target=self._read_all, args=(records,), name="optimum-tpu reader", daemon=True),
            threading.Thread(target=self._encode_all, name="optimum-tpu encoder", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def make_room(self) -> None:
        """Takes note that a row has ended, so that another may be read."""
        self._ended_rows += 1
        self._read_ahead.release()

    def close(self) -> None:
        self._closed = True
        self._read_ahead.release()
        self._waiting.put(InputEnded())
        for thread in self._threads:
            thread.join(INTERRUPT_SECONDS)  # the caller's own iterator may be waiting for a row that never comes

    def _read_all(self, records: Iterable[tuple[int, Record]]) -> None:
        try:
            for position, record in records:
                self._read_ahead.acquire()
                if self._closed:
                    return
                self._waiting.put(self._read(position, record))
        except BaseException as error:
            self._waiting.put(InputEnded(error))
        else:
            self._waiting.put(InputEnded())

    def _read(self, position: int, record: Record) -> _RowRead | RowRefused:
        fields = self._settings.fields
        outcome = Outcome(position, record.place, read_id(record, fields), read_kept(record, fields))
        try:
            row = self._read_row(record)
            if row.adapter:
                outcome = replace(outcome, adapter=row.adapter)
            return _RowRead(outcome, self._tasks.make(row, position))
        except InvalidInputError as error:
            return RowRefused(replace(outcome, problem=str(error)))

    def _read_row(self, record: Record) -> Row:
        if isinstance(record.value, Mapping):
            self._unused.note(record.value)
        row = read_row(record, self._settings)
        if row.ignores_system:
            self._unused.note_system()
        return row

    def _encode_all(self) -> None:
        try:
            while not self._closed:
                self._encode(self._gather())
        except BaseException as error:
            self._deliver(InputEnded(error))

    def _gather(self) -> list[_Unencoded]:
        """Waits for the next message, and returns it with those that follow soon enough to be encoded with it."""
        messages = [self._waiting.get()]
        engine_has_room = self._delivered_rows - self._ended_rows < self._batch_size
        longest_pause = _PAUSE_SECONDS if engine_has_room else _GATHERING_SECONDS
        deadline = time.monotonic() + _GATHERING_SECONDS
        with suppress(Empty):
            while len(messages) < self._rows_at_once and not isinstance(messages[-1], InputEnded):
                seconds_left = max(0, deadline - time.monotonic())
                messages.append(self._waiting.get(timeout=min(seconds_left, longest_pause)))
        return messages

    def _encode(self, messages: list[_Unencoded]) -> None:
        texts = [text for message in messages if isinstance(message, _RowRead) for text in message.task.texts]
        prompts = iter(self._tokenizer.encode_all(texts))
        self._delivered_rows += len(messages)
        for message in messages:
            if isinstance(message, _RowRead):
                own_prompts = list(islice(prompts, len(message.task.texts)))
                self._deliver(_encoded(message, own_prompts))
            else:
                self._deliver(message)


def _encoded(row: _RowRead, prompts: list[list[int]]) -> RowReady | RowRefused:
    try:
        return RowReady(row.outcome, row.task.with_tokens(*prompts))
    except InvalidInputError as error:
        return RowRefused(replace(row.outcome, problem=str(error)))
