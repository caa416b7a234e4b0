"""Keeps changes of the weights out of the calls of `generate()`, which may each be many requests to the engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from optimum_tpu.errors import UnsupportedError

RowAdapters = list[str | None]  # a name for each row, or one for all. None is the base model.


class Calls:
    """A readers-writer lock: calls of `generate()` share the model, and a change of its weights has it alone.

    A change that waits holds new calls back, except those that are made from inside another.
    """

    def __init__(self) -> None:
        self._condition = threading.Condition()  # guards the two below
        self._running = 0
        self._is_changing = False
        self._of_thread = threading.local()

    @property
    def adapters(self) -> RowAdapters | None:
        """The adapters of the call that this thread is in. transformers' loops do not hand them to every pass."""
        return getattr(self._of_thread, "adapters", None)

    @contextmanager
    def generating(self, choose_adapters: Callable[[], RowAdapters]) -> Iterator[None]:
        """Holds the lock for a call. Its adapters are chosen after the wait, since a change may set or delete one."""
        outer = self.adapters
        is_nested = outer is not None
        with self._condition:
            self._condition.wait_for(lambda: is_nested or not self._is_changing)
            self._running += 1
        try:
            self._of_thread.adapters = choose_adapters()
            yield
        finally:
            self._of_thread.adapters = outer
            with self._condition:
                self._running -= 1
                self._condition.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Holds the lock for a change, once the calls under way have ended."""
        if self.adapters is not None:
            raise UnsupportedError("weights and adapters cannot change inside `generate()`: wait for it to return")
        with self._condition:
            self._condition.wait_for(lambda: not self._is_changing)
            self._is_changing = True
        try:
            with self._condition:
                self._condition.wait_for(lambda: not self._running)
            yield
        finally:
            with self._condition:
                self._is_changing = False
                self._condition.notify_all()
