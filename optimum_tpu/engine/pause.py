"""Work that needs the devices to itself, such as new weights. One thread waits for it, and the engine's does it."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from optimum_tpu.engine.waiting import next_item


class Pause:
    """It has its place in the engine's queue of arrivals, and no request passes it."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._outcome: Future[None] = Future()

    def wait(self, enqueue: Callable[[list["Pause"]], None]) -> None:
        """Raises what the work raised. Ctrl-C withdraws the work or, if it has begun, waits for its end."""
        ended: SimpleQueue[Future[None]] = SimpleQueue()
        self._outcome.add_done_callback(ended.put)
        try:
            enqueue([self])
            next_item(ended)
        finally:
            if not self._outcome.cancel():
                self._outcome.exception()
        self._outcome.result()

    def run(self) -> None:
        if not self._outcome.set_running_or_notify_cancel():
            return
        try:
            self._work()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)
