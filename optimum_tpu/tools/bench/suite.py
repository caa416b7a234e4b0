"""Runs the chosen workloads: the peer first, since JAX reserves most of a GPU with its first array."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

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


def run(subject: Subject, workloads: Collection[str], peer: Peer, profile: bool) -> Iterator[Result]:
    """Yields each result as soon as it is measured."""
    options = subject.options
    if "latent" in workloads and not subject.is_shape:
        raise UnsupportedError("the workload `latent` needs --shape")
    # These two start processes that need the devices, so this one must not have opened them yet.
    if "startup" in workloads:
        with subject.checkpoint() as model_id:
            yield from startup.measure(model_id, options.flags)
    if "kernel-check" in workloads:
        yield startup.kernel_check(subject.name, options.flags)

    runtime = open_runtime(options.runtime, options.tensor_parallel)
    dtype = choose_dtype(subject.config(), options, runtime.platform)
    profiler = _profiler(runtime) if profile else None
    compared = {name: requests for name, requests in request_sets_for(runtime.platform).items() if name in workloads}
    peer_rates = peer.measure(subject.load_theirs, runtime.platform, dtype, compared)
    check_parity(runtime)

    engine_workloads = [name for name in workloads if name in ENGINE]
    cache_workloads = [name for name in workloads if name in CACHES]
    format_workloads = [name for name in workloads if name in FORMATS]
    if engine_workloads or cache_workloads or format_workloads or "adapters" in workloads:
        rates = Rates.measure(runtime, dtype)  # from which the ceilings follow
        yield Result("copy bandwidth", rates.bytes_per_second / 1e9, "GB/s")
        yield Result("matrix rate", rates.flops_per_second / 1e9, "GFLOP/s")
    if engine_workloads:
        yield from _measure_engine(subject, runtime, rates, engine_workloads, peer_rates, profiler)
    for name in cache_workloads:
        yield from long.compare_caches(name, subject, long.long_context(runtime.platform), rates, profiler)
    for name in format_workloads:
        yield from formats.compare(name, subject, dtype, rates, profiler)
    if "adapters" in workloads:
        yield from training.adapters(subject, rates, profiler)
    if "update" in workloads:
        yield training.update(subject)
    if "speculation" in workloads:
        yield from speculation.with_set_drafts(subject)
    if "drafts" in workloads:
        yield from speculation.on_real_text(subject)
    if "stock-xla" in workloads:
        yield from stock_xla.measure(runtime, dtype, subject.load_theirs, subject.load_ours)
    if "loading" in workloads:
        yield from loading.measure(options)
    if "host" in workloads:
        yield from host.measure()
    if "batch" in workloads:
        with subject.checkpoint() as model_id:
            yield from batch.measure(model_id, options, batch.data_set_for(runtime.platform))
    if "batch-memory" in workloads:
        yield from batch_memory.measure()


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
    peer_rates: dict[str, dict[str, float]],
    profiler: Profiler | None,
) -> Iterator[Result]:
    """Yields the results of the workloads that share one loaded model."""
    loaded = subject.load()
    if runtime.platform != "cpu" and _MANY_SHAPES.intersection(workloads):
        loaded.warm_up()  # compiles side by side, which is quicker than each shape as it is met
    bench = EngineWorkloads(loaded, rates, profiler)
    request_sets = request_sets_for(runtime.platform)
    context = long.long_context(runtime.platform)
    others: dict[str, Callable[[], list[Result]]] = {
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
