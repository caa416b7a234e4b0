"""Compiles each stage once, and runs stages on the named arrays that live on the devices."""

import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from optimum_tpu.executor.stages import SAMPLER, Stage, Stages
from optimum_tpu.graph.ir import Node
from optimum_tpu.runtimes.protocol import Array, Program, Runtime

Key = tuple[str, int]  # a stage and its bucket
logger = logging.getLogger(__name__)


class Programs:
    def __init__(self, runtime: Runtime, stages: Stages, parameters: dict[str, Array]) -> None:
        self.runtime, self.stages = runtime, stages
        self.arrays = dict(parameters)
        self._parameters = frozenset(parameters)
        self._compiled: dict[Key, tuple[Program, dict[str, Node], tuple[str, ...]]] = {}
        self._uploads: dict[Node, tuple[bytes, Array]] = {}
        self._compiling = threading.Lock()

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def everything(self) -> list[Key]:
        """All that any request can need, slowest to compile first."""
        limits, by_row = self.stages.limits, ("head", "logprobs", "gather", *SAMPLER)
        layers = [("layers", tokens) for tokens in reversed(limits.token_buckets)]
        return [
            *layers,
            *((name, rows) for name in by_row for rows in limits.row_buckets),
            ("load_slot", 0),
            ("reset", 0),
        ]

    def compile(self, keys: Iterable[Key]) -> None:
        """Compiles those that are missing, side by side."""
        if not (missing := [key for key in dict.fromkeys(keys) if key not in self._compiled]):
            return
        started = time.monotonic()

        def compile_one(key: Key, stage: Stage) -> None:
            reads = {node.attrs["name"]: node for node in stage.graph.inputs}
            self._compiled[key] = (self.runtime.compile(stage.graph), reads, stage.writes)
            done = sum(key in self._compiled for key in missing)
            logger.info("Compiled %s[%d] (%d of %d, %.0f s)", *key, done, len(missing), time.monotonic() - started)

        with self._compiling, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            jobs = [
                pool.submit(compile_one, key, self.stages.build(*key)) for key in missing if key not in self._compiled
            ]
            for job in jobs:
                job.result()

    def run(self, name: str, size: int = 0, /, **given: np.ndarray | str) -> None:
        """Starts a stage. An input is the array of its name, unless `given` has an upload or another name for it."""
        if (name, size) not in self._compiled:
            self.compile([(name, size)])
        program, reads, writes = self._compiled[name, size]
        arrays = self.arrays
        inputs = {key: arrays[x] if isinstance(x, str) else self._upload(reads[key], x) for key, x in given.items()}
        arguments = [inputs[key] if key in inputs else arrays[key] for key in reads]
        for key in writes:  # first, so that the new values can take their memory
            arrays.pop(key, None)
        arrays.update(zip(writes, program(*arguments)))

    def _upload(self, node: Node, value: np.ndarray) -> Array:
        """An upload costs the host more than a launch does, and most are the same from one step to the next."""
        content, last = value.tobytes(), self._uploads.get(node)
        if last is None or last[0] != content:
            last = self._uploads[node] = (content, self.runtime.upload(node, value))
        return last[1]

    def drop_state(self) -> None:
        """Frees all but the parameters."""
        self._uploads = {}
        self.arrays = {name: array for name, array in self.arrays.items() if name in self._parameters}

    def close(self) -> None:
        self.arrays, self._uploads = {}, {}
        self._compiled.clear()
        _return_free_memory()


def _return_free_memory() -> None:
    """glibc keeps what the compiler's threads have freed, and the next model's threads take more beside it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
