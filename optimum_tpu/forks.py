"""Refuses a forked child, which inherits the open devices without the threads that drive them and would hang."""

import os
from functools import cache

from optimum_tpu.errors import DeviceError


def refuse_a_fork() -> None:
    """Raises in any process but the one that called this first."""
    if _first_caller() != os.getpid():
        raise DeviceError(
            "this process was forked from one that had opened the devices, so it cannot use them: start it with "
            '`multiprocessing.get_context("spawn")` and load the model there, or use threads, which share one model'
        )


@cache
def _first_caller() -> int:
    return os.getpid()
