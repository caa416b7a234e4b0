"""Compiles each stage once, and runs stages on the named arrays that live on the devices."""

import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from optimum_tpu.executor.drawing import SAMPLERS
from optimum_tpu.executor.stages import Stages
from optimum_tpu.graph.ir import Node
from optimum_tpu.progress import wait_with_progress
from optimum_tpu.runtimes.protocol import Array, Program, Runtime

Key = tuple[str, int]  # a stage and its bucket
_LARGEST_COMPARED_BYTES = 2**16  # larger uploads are page tables and masks, which seldom repeat
logger = logging.getLogger(__name__)


class _Compiled(NamedTuple):
    program: Program
    reads: dict[str, Node]  # its inputs, by the names of their arrays
    writes: tuple[str, ...]


class _Upload(NamedTuple):
    value: np.ndarray
    array: Array


class Programs:
    def __init__(self, runtime: Runtime, stages: Stages, weights: dict[str, Array]) -> None:
        self.runtime = runtime
        self.stages = stages
        self.arrays = dict(weights)
        self._weight_names = frozenset(weights)
        self._compiled: dict[Key, _Compiled] = {}
        self._uploads: dict[str, _Upload] = {}
        self._compiling = threading.Lock()

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def everything(self) -> list[Key]:
        """Lists all that any request can need, slowest to compile first."""
        limits = self.stages.limits
        by_token = [("layers", tokens) for tokens in reversed(limits.token_buckets)]
        samplers = (*SAMPLERS, "sample_after_drafts") if limits.max_drafts else SAMPLERS
        names = (*samplers[::-1], "head", "logprobs", "gather")
        by_row = [(name, rows) for name in names for rows in limits.row_buckets]
        can_fork = limits.max_batch_size > 1 and self.stages.has_pages
        for_forks = [("copy_page", pool) for pool in range(len(limits.pool_pages)) if can_fork]
        for_drafts = [("advance", tokens) for tokens in limits.buckets_for_drafts]
        return [*by_token, *by_row, *for_drafts, *for_forks, ("load_history", 0), ("load_bias", 0), ("reset", 0)]

    def compile(self, keys: Iterable[Key]) -> None:
        """Compiles those that are missing, side by side."""
        if not (missing := self._missing(keys)):
            return
        started = time.monotonic()
        building = threading.Lock()

        def compile_one(key: Key) -> None:
            with building:  # one at a time, so that stages share their traces, and the first start to compile soon
                stage = self.stages.build(*key)
            reads = {node.name: node for node in stage.graph.inputs}
            self._compiled[key] = _Compiled(self.runtime.compile(stage.graph), reads, stage.writes)
            done = len(missing) - len(self._missing(missing))
            logger.info("Compiled %s[%d] (%d of %d, %.0f s)", *key, done, len(missing), time.monotonic() - started)

        with self._compiling, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            futures = [pool.submit(compile_one, key) for key in self._missing(missing)]
            wait_with_progress(futures, "Compiling")

    def _missing(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in dict.fromkeys(keys) if key not in self._compiled]

    def run(self, name: str, size: int = 0, /, **uploads: np.ndarray) -> None:
        """Starts a stage. Each of its inputs is the array of that name, which an upload first replaces."""
        if (name, size) not in self._compiled:
            self.compile([(name, size)])
        program, reads, writes = self._compiled[name, size]
        arrays = self.arrays
        for key, value in uploads.items():
            if not self._holds(key, value):
                arrays[key] = self.runtime.upload(reads[key], value)
                self._uploads.pop(key, None)
                if value.nbytes <= _LARGEST_COMPARED_BYTES:
                    self._uploads[key] = _Upload(value, arrays[key])
        arguments = [arrays[key] for key in reads]
        for key in writes:  # first, so that the new values can take their memory
            arrays.pop(key, None)
        arrays.update(zip(writes, program(*arguments)))

    def _holds(self, name: str, value: np.ndarray) -> bool:
        """Tells whether the array is still an upload of this value. An upload costs the host more than a launch."""
        last = self._uploads.get(name)
        return last is not None and last.array is self.arrays.get(name) and np.array_equal(last.value, value)

    def take(self, name: str) -> Array:
        """Starts to copy an array to the host, and keeps no reference to it."""
        array = self.arrays.pop(name)
        self.runtime.start_read(array)
        return array

    def drop_state(self) -> None:
        """Frees all but the weights."""
        self._uploads = {}
        self.arrays = {name: array for name, array in self.arrays.items() if name in self._weight_names}

    def close(self) -> None:
        self.arrays = {}
        self._uploads = {}
        self._compiled.clear()
        _return_free_memory()


def _return_free_memory() -> None:
    """Hands back what the compiler's threads have freed. glibc would keep it, and take more for the next model."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
