"""The host memory that loading takes, on a checkpoint of 2.5 GB that is written for the purpose."""

import ctypes
import gc
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from optimum_tpu.graph.capture import skeleton
from optimum_tpu.loading.blueprint import Blueprint, choose_context
from optimum_tpu.loading.load import load_pretrained
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.shapes import shape_config


def _anonymous_bytes() -> int:
    """Mapped files are left out: the system drops their pages when it needs to."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(options: LoadOptions) -> list[Result]:
    config, options = shape_config("llama-1b"), replace(options, dtype="bfloat16")
    module = skeleton.from_config(config, torch.bfloat16)
    shapes = {name: x.shape for name, x in module.named_parameters()}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(
            {name: torch.ones(x, dtype=torch.bfloat16) for name, x in shapes.items()}, Path(folder, "model.safetensors")
        )
        runtime = open_runtime(options.runtime, options.tensor_parallel)
        Blueprint.of(module, runtime, options, choose_context(module, options))  # tracing is not counted
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or loading would reuse memory that is counted in the first sample
        samples, done = [_anonymous_bytes()], threading.Event()

        def watch() -> None:
            while not done.wait(0.002):
                samples.append(_anonymous_bytes())

        threading.Thread(target=watch, daemon=True).start()
        try:
            blueprint = (loaded := load_pretrained(folder, options)).blueprint
            samples.append(_anonymous_bytes())
        finally:
            done.set()
        loaded.engine.close()
    on_host = blueprint.parts.weight_bytes * blueprint.runtime.devices * (blueprint.runtime.platform == "cpu")
    largest = {"the largest tensor": max(shape.numel() for shape in shapes.values()) * 2 / 2**20}
    return [
        Result(
            "loading, peak memory beyond the devices'", (max(samples) - samples[0] - on_host) / 2**20, "MiB", largest
        )
    ]
