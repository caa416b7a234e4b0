"""The host memory that loading takes, on a checkpoint of 2.5 GB that is written for the purpose."""

import ctypes
import gc
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from optimum_tpu.graph.capture import skeleton
from optimum_tpu.loading.blueprint import Blueprint, choose_context
from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.tools.bench.checkpoints import write_checkpoint
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.shapes import shape_config

_DTYPE = torch.bfloat16
_MIB = 2**20
_SECONDS_BETWEEN_SAMPLES = 0.002


def measure(options: LoadOptions) -> list[Result]:
    """Measures the peak of the host's memory during a load, beside the size of the largest tensor."""
    options = replace(options, dtype="bfloat16")
    config = shape_config("llama-1b")
    module = skeleton.from_config(config, _DTYPE)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(config, Path(folder))
        runtime = open_runtime(options.runtime, options.tensor_parallel)
        Blueprint.of(module, runtime, options, choose_context(module, options))  # tracing is not counted
        with _memory_samples() as samples:
            loaded = load_pretrained(folder, options)
        loaded.close()
    peak = max(samples) - samples[0]
    if runtime.platform == "cpu":  # where the devices' memory is the host's
        peak -= loaded.weight_bytes
    largest_tensor = max(weight.numel() for weight in module.parameters()) * _DTYPE.itemsize
    peers = {"the largest tensor": largest_tensor / _MIB}
    return [Result("loading, peak memory beyond the devices'", peak / _MIB, "MiB", peers)]


@contextmanager
def _memory_samples() -> Iterator[list[int]]:
    """Yields a list that fills with the process's anonymous memory, from before the block until its end."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the block would reuse memory that is counted in the first sample
    samples = [_anonymous_bytes()]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            samples.append(_anonymous_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield samples
        samples.append(_anonymous_bytes())
    finally:
        done.set()
        watcher.join()


def _anonymous_bytes() -> int:
    """Returns the process's memory without mapped files, whose pages the system drops when it needs to."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared
