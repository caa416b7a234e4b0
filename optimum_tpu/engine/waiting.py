"""Waits for the engine's updates in a way that Ctrl-C can always interrupt."""

from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
# The system may hand a signal to any thread. Python then acts on it only once the main thread wakes by itself.
_WAKE_SECONDS = 0.1


def next_item(queue: SimpleQueue[T]) -> T:
    """Returns the queue's next item, however long that takes."""
    while True:
        try:
            return queue.get(timeout=_WAKE_SECONDS)
        except Empty:
            continue
