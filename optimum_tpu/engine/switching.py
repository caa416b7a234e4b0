"""Keeps other threads from holding up the engine's."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The engine gives up the interpreter lock for each launch. By default a busy thread would keep it for 5 ms each time.
SWITCH_SECONDS = 0.0005


@contextmanager
def quick_switches() -> Iterator[None]:
    previous = sys.getswitchinterval()
    sys.setswitchinterval(min(previous, SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(previous)
