"""Keeps changes of the weights out of the calls of `generate()`, which may each be many requests to the engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from optimum_tpu.errors import UnsupportedError

RowAdapters = list[str | None]  # a name for each row, or one for all. None is the base model.


class Calls:
    """Calls share the model, and a change has it alone. A change that waits holds new calls back."""

    def __init__(self) -> None:
        self._condition = threading.Condition()  # guards the two below
        self._running = 0
        self._is_changing = False
        self._of_thread = threading.local()

    @property
    def adapters(self) -> RowAdapters | None:
        """Those of the call that this thread is in. transformers' loops do not pass them to every forward pass."""
        return getattr(self._of_thread, "adapters", None)

    @contextmanager
    def generating(self, choose_adapters: Callable[[], RowAdapters]) -> Iterator[None]:
        """Chooses the call's adapters once its wait is over, since a change may set or delete one."""
        outer = self.adapters
        with self._condition:
            self._condition.wait_for(lambda: outer is not None or not self._is_changing)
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
