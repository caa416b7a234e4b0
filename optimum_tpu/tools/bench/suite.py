"""Runs the chosen workloads: the peer first, since JAX reserves most of a GPU with its first array."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from optimum_tpu.api.model import Model
from optimum_tpu.errors import InvalidInputError, UnsupportedError
from optimum_tpu.loading import load
from optimum_tpu.loading.blueprint import choose_dtype
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.runtimes.protocol import Runtime
from optimum_tpu.text.tokenizer import Tokenizer
from optimum_tpu.tools.bench import http, loading, startup, stock_xla
from optimum_tpu.tools.bench.device import Rates, check_parity
from optimum_tpu.tools.bench.engine import Profiler, Workloads
from optimum_tpu.tools.bench.jobs import jobs_for
from optimum_tpu.tools.bench.peer import Peer
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.shapes import SHAPES, shape_config

_OF_THE_ENGINE = ("one", "many", "traffic", "decode", "prefill", "prefix", "scaling", "int8")


@dataclass(frozen=True)
class Subject:
    """A checkpoint, or one of `SHAPES` with random weights."""

    name: str
    options: LoadOptions

    def config(self) -> Any:
        if self.name in SHAPES:
            return shape_config(self.name)
        return load.read_config(load.find_base(self.name, self.options)[0])

    def ours(self, **options: Any) -> Model:
        chosen = replace(self.options, **options)
        if self.name in SHAPES:
            return Model(load.load_random(self.config(), chosen))
        return Model(load.load_pretrained(self.name, chosen))

    def theirs(self, dtype: torch.dtype) -> Any:
        if self.name in SHAPES:
            return transformers.AutoModelForCausalLM.from_config(self.config(), dtype=dtype)
        trust = self.options.trust_remote_code
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.name, dtype=dtype, trust_remote_code=trust, **self.options.hub
        )


def run(subject: Subject, workloads: Collection[str], peer: Peer, profile: bool) -> Iterator[Result]:
    options = subject.options
    if subject.name in SHAPES and (needy := {"startup", "http", "batch"}.intersection(workloads)):
        raise InvalidInputError(f"`{needy.pop()}` needs a checkpoint and its tokenizer: pass --model-id, not --shape")
    if "startup" in workloads:  # its processes need the devices, so this one must not have opened them
        yield from startup.measure(subject.name, options.flags)
    if "kernel-check" in workloads:  # and so do these
        yield startup.kernel_check(subject.name, options.flags)
    runtime = open_runtime(options.runtime, options.tensor_parallel)
    dtype = choose_dtype(subject.config(), options, runtime.platform)
    profiler = _profiler(runtime) if profile else None
    shared = {name: job for name, job in jobs_for(runtime.platform).items() if name in workloads}
    compared = peer.measure(subject.theirs, runtime.platform, dtype, shared)
    check_parity(runtime)
    if chosen := [name for name in workloads if name in _OF_THE_ENGINE]:
        yield from _engine(subject, runtime, dtype, chosen, compared, profiler)
    if "stock-xla" in workloads:
        yield from stock_xla.measure(runtime, dtype, subject.theirs, subject.ours)
    if "loading" in workloads:
        yield from loading.measure(options)
    if "http" in workloads:
        loaded, tokenizer = load.load_pretrained(subject.name, options), Tokenizer.load(subject.name, options)
        for protocol in http.PROTOCOLS:
            yield from http.compare_with_engine(loaded, tokenizer, protocol)
        loaded.engine.close()
    if {"batch", "batch-memory"}.intersection(workloads):
        from optimum_tpu.tools.bench import batch  # it needs pyarrow

        yield from batch.throughput(subject.name, options) if "batch" in workloads else ()
        yield from batch.peak_memory() if "batch-memory" in workloads else ()


def _profiler(runtime: Runtime) -> Profiler:
    if runtime.name != "jax":
        raise UnsupportedError("--profile needs the JAX runtime")
    from optimum_tpu.runtimes.jax.profile import profile

    return profile


def _engine(
    subject: Subject,
    runtime: Runtime,
    dtype: torch.dtype,
    workloads: list[str],
    compared: dict[str, dict[str, float]],
    profiler: Profiler | None,
) -> Iterator[Result]:
    rates, jobs = Rates.measure(runtime, dtype), jobs_for(runtime.platform)
    yield Result("copy bandwidth", rates.bytes_per_second / 1e9, "GB/s")
    yield Result("matrix rate", rates.flops_per_second / 1e9, "GFLOP/s")
    model = subject.ours()
    if runtime.platform != "cpu" and set(workloads) - {"one", "int8"}:
        model._loaded.engine.warm_up()  # side by side, which is quicker than each shape as it is met
    measured = Workloads(model, rates, profiler)
    for name in workloads:
        if name in jobs:
            yield replace(measured.throughput(jobs[name]), peers=compared[name])
        elif name != "int8":
            yield from getattr(measured, name)()
    plain = measured.throughput(jobs["one"]) if "int8" in workloads else None
    model.close()
    if plain:
        result = Workloads(subject.ours(quantize="int8"), rates, profiler).throughput(jobs["one"])
        yield replace(result, name=f"int8, {result.name}", peers={str(dtype): plain.value})
