"""Runs the chosen workloads: the peer first, since JAX reserves most of a GPU with its first array."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

import torch

from optimum_tpu.errors import UnsupportedError
from optimum_tpu.loading.blueprint import choose_dtype
from optimum_tpu.runtimes import open_runtime
from optimum_tpu.runtimes.protocol import Runtime
from optimum_tpu.tools.bench import (
    batch,
    batch_memory,
    formats,
    host,
    loading,
    long,
    speculation,
    startup,
    stock_xla,
    training,
)
from optimum_tpu.tools.bench.device import Rates, check_parity
from optimum_tpu.tools.bench.engine import EngineWorkloads, Profiler
from optimum_tpu.tools.bench.peer import Peer
from optimum_tpu.tools.bench.request_sets import request_sets_for
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.subject import Subject
from optimum_tpu.tools.bench.workloads import CACHES, ENGINE, FORMATS

_MANY_SHAPES = {"many", "crowd", "traffic", "decode", "prefix", "turn", "scaling", "capacity"}
_WITH_CEILINGS = {*ENGINE, *CACHES, *FORMATS, "adapters"}

Measure = Callable[[], Iterable[Result]]
PeerRates = dict[str, dict[str, float]]  # tokens a second, by workload and by transformers' mode


def run(subject: Subject, workloads: Collection[str], peer: Peer, profile: bool) -> Iterator[Result]:
    """Yields each result as soon as it is measured."""
    if "latent" in workloads and not subject.is_shape:
        raise UnsupportedError("the workload `latent` needs --shape")
    yield from _measure_starts(subject, workloads)

    options = subject.options
    runtime = open_runtime(options.runtime, options.tensor_parallel)
    dtype = choose_dtype(subject.config(), options, runtime.platform)
    profiler = _profiler(runtime) if profile else None
    compared = {name: requests for name, requests in request_sets_for(runtime.platform).items() if name in workloads}
    peer_rates = peer.measure(subject.load_theirs, runtime.platform, dtype, compared)
    check_parity(runtime)

    if _WITH_CEILINGS.intersection(workloads):
        yield from _measure_beside_ceilings(subject, workloads, runtime, dtype, peer_rates, profiler)
    for name, measure in _without_ceilings(subject, runtime, dtype).items():
        if name in workloads:
            yield from measure()


def _measure_starts(subject: Subject, workloads: Collection[str]) -> Iterator[Result]:
    """Times new processes. They need the devices, so this one must not have opened them yet."""
    if "startup" in workloads:
        with subject.checkpoint() as model_id:
            yield from startup.measure(model_id, subject.options.flags)
    if "kernel-check" in workloads:
        yield startup.kernel_check(subject.name, subject.options.flags)


def _measure_beside_ceilings(
    subject: Subject,
    workloads: Collection[str],
    runtime: Runtime,
    dtype: torch.dtype,
    peer_rates: PeerRates,
    profiler: Profiler | None,
) -> Iterator[Result]:
    """Yields the device's own rates, and then the results whose ceilings follow from them."""
    rates = Rates.measure(runtime, dtype)
    yield Result("copy bandwidth", rates.bytes_per_second / 1e9, "GB/s")
    yield Result("matrix rate", rates.flops_per_second / 1e9, "GFLOP/s")

    def chosen(kind: Collection[str]) -> list[str]:
        return [name for name in workloads if name in kind]

    if engine_workloads := chosen(ENGINE):
        yield from _measure_engine(subject, runtime, rates, engine_workloads, peer_rates, profiler)
    for name in chosen(CACHES):
        yield from long.compare_caches(name, subject, long.long_context(runtime.platform), rates, profiler)
    for name in chosen(FORMATS):
        yield from formats.compare(name, subject, dtype, rates, profiler)
    if "adapters" in workloads:
        yield from training.adapters(subject, rates, profiler)


def _without_ceilings(subject: Subject, runtime: Runtime, dtype: torch.dtype) -> dict[str, Measure]:
    """Returns the remaining workloads, in the order in which they run. Each loads what it needs."""

    def batch_job() -> Iterator[Result]:
        with subject.checkpoint() as model_id:
            yield from batch.measure(model_id, subject.options, batch.data_set_for(runtime.platform))

    return {
        "update": lambda: [training.update(subject)],
        "speculation": lambda: speculation.with_set_drafts(subject),
        "drafts": lambda: speculation.on_real_text(subject),
        "stock-xla": lambda: stock_xla.measure(runtime, dtype, subject.load_theirs, subject.load_ours),
        "loading": lambda: loading.measure(subject.options),
        "host": host.measure,
        "batch": batch_job,
        "batch-memory": batch_memory.measure,
    }


def _profiler(runtime: Runtime) -> Profiler:
    if runtime.name != "jax":
        raise UnsupportedError("--profile needs the JAX runtime")
    from optimum_tpu.runtimes.jax.profile import profile

    return profile


def _measure_engine(
    subject: Subject,
    runtime: Runtime,
    rates: Rates,
    workloads: list[str],
    peer_rates: PeerRates,
    profiler: Profiler | None,
) -> Iterator[Result]:
    """Yields the results of the workloads that share one loaded model."""
    loaded = subject.load()
    if runtime.platform != "cpu" and _MANY_SHAPES.intersection(workloads):
        loaded.warm_up()  # compiles side by side, which is quicker than each shape as it is met
    bench = EngineWorkloads(loaded, rates, profiler)
    request_sets = request_sets_for(runtime.platform)
    context = long.long_context(runtime.platform)
    others: dict[str, Measure] = {
        "decode": bench.decode,
        "prefill": bench.prefill,
        "prefix": bench.prefix,
        "turn": bench.turn,
        "scaling": bench.scaling,
        "long": lambda: [*bench.prefill(context), bench.decode_after(1, context)],
        "capacity": lambda: [long.capacity(loaded, context)],
    }
    for name in workloads:
        if name in request_sets:
            greedy = {"greedy": bench.throughput(request_sets["one"]).value} if name == "sampled" else {}
            yield replace(bench.throughput(request_sets[name]), peers=peer_rates[name] | greedy)
        elif name == "http":
            from optimum_tpu.tools.bench import serving  # only these two workloads need FastAPI

            yield from serving.measure(loaded, subject.tokenizer())
        elif name == "guards":
            from optimum_tpu.tools.bench import guards

            yield from guards.measure(loaded, subject.tokenizer())
        elif name in others:
            yield from others[name]()
    loaded.close()
