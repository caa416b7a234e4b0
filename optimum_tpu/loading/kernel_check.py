"""The check at load: a tuned kernel is used only if it compiles here and agrees with the portable path."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from optimum_tpu.engine.limits import Limits
from optimum_tpu.errors import first_line
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.layers import PORTABLE, KernelLayer
from optimum_tpu.loading import verdicts
from optimum_tpu.loading.kernel_trials import comparison
from optimum_tpu.loading.kernel_trials.trial import Comparison, Values
from optimum_tpu.loading.verdicts import Verdict
from optimum_tpu.runtimes.hosts import Hosts
from optimum_tpu.runtimes.protocol import Array, Program, Runtime

logger = logging.getLogger(__name__)
Gather = Callable[[Any], list[Any]]  # gives every host's value
# Of the largest result, by the bytes in a number. Rounding explains up to a third of it.
_TOLERANCES = {2: 2e-2, 4: 5e-3}
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")


class _Problem(NamedTuple):
    text: str
    lasting: bool = True  # or it may be the machine's passing state, such as a lack of memory


def check_kernels(
    layers: list[KernelLayer], runtime: Runtime, limits: Limits, hosts: Hosts | None
) -> dict[KernelLayer, Verdict]:
    """Returns a verdict for each layer that has a tuned kernel, the same on every host, and warns of failures."""
    gather: Gather = hosts.gather if hosts else lambda value: [value]
    keys = {layer: _key(layer, runtime, limits) for layer in layers if runtime.kernel_name(layer) != PORTABLE}
    found: dict[KernelLayer, Verdict] = {}
    for layer, key in keys.items():
        kept = verdicts.kept(key)
        hosts_agree = len(set(gather(str(kept)))) == 1  # if one host must try a kernel, all must
        if kept and hosts_agree:
            found[layer] = kept
    untried = [layer for layer in keys if layer not in found]
    for layer, problem in _try(untried, runtime, limits, gather).items():
        text = problem.text if problem else None
        found[layer] = Verdict(runtime.kernel_name(layer), str(layer), runtime.device_kind, text)
        if problem is None or problem.lasting:
            verdicts.keep(keys[layer], found[layer])
    if failures := [str(verdict) for verdict in found.values() if verdict.problem]:
        logger.warning(f"The slower, portable path is used instead of a tuned kernel: {'; '.join(failures)}.")
    return {layer: found[layer] for layer in keys}


def _key(layer: KernelLayer, runtime: Runtime, limits: Limits) -> str:
    """Returns all that a verdict depends on. That leaves out the size of the cache, which follows the free memory."""
    shapes = (limits.max_total_tokens, limits.max_batch_size, limits.page_size, limits.token_buckets)
    flags = [os.environ.get(name) for name in _COMPILER_VARIABLES]
    return repr((layer, shapes, runtime.name, runtime.device_kind, flags))


def _try(
    layers: list[KernelLayer], runtime: Runtime, limits: Limits, gather: Gather
) -> dict[KernelLayer, _Problem | None]:
    if not layers:
        return {}
    started = time.monotonic()
    comparisons = {layer: comparison(layer, limits, runtime.state) for layer in layers}
    graphs = [graph for compared in comparisons.values() for graph in compared.graphs]
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        programs = {graph: pool.submit(runtime.compile, graph, autotune=False) for graph in graphs}

    def on_any_host(problem: _Problem | None) -> _Problem | None:
        return next((_Problem(*found) for found in gather(problem) if found), None)

    problems = {}
    for layer, compared in comparisons.items():
        # A program starts only once every host has it.
        problem = on_any_host(_compile_problem(compared, programs))
        problems[layer] = problem or on_any_host(_run_problem(compared, programs, runtime, layer))
    logger.info("Checked %d tuned kernels in %.1f s", len(layers), time.monotonic() - started)
    return problems


def _compile_problem(compared: Comparison, programs: dict[Graph, Future[Program]]) -> _Problem | None:
    for trial in compared.trials:
        if error := programs[trial.graph].exception():
            return _Problem(f"does not compile ({_cause(error)})")
    if error := programs[compared.reference].exception():
        return _Problem(f"could not be checked ({_cause(error)})", lasting=False)
    return None


def _run_problem(
    compared: Comparison, programs: dict[Graph, Future[Program]], runtime: Runtime, layer: KernelLayer
) -> _Problem | None:
    try:
        error = _largest_error(compared, programs, runtime)
    except Exception as failure:
        return _Problem(f"could not be checked ({_cause(failure)})", lasting=False)
    logger.debug("The error of the kernel for %s is %.1e", layer, error)
    tolerance = _TOLERANCES[compared.dtype.itemsize]
    if not np.isfinite(error):
        return _Problem("gives numbers that are not finite")
    if error > tolerance:
        return _Problem(f"differs from the portable path by {error:.1%}, where {tolerance:.1%} is allowed")
    return None


def _largest_error(compared: Comparison, programs: dict[Graph, Future[Program]], runtime: Runtime) -> float:
    def place(node: Node, value: Tensor) -> Array:
        return runtime.place(node, lambda device: value)

    def placed(values: Values) -> dict[Node, Array]:
        return {node: place(node, value) for node, value in values.items()}

    def run(graph: Graph, arrays: dict[Node, Array]) -> Array:
        return programs[graph].result()(*(arrays[node] for node in graph.inputs))[0]

    arrays = placed(compared.document)
    arrays[compared.expected] = run(compared.reference, arrays)
    errors = [run(trial.graph, arrays | placed(step)) for trial in compared.trials for step in trial.steps]
    return float(np.max([runtime.read(error) for error in errors]))


def _cause(error: BaseException) -> str:
    """Returns the start of the message. A compiler's can run to pages."""
    return f"{type(error).__name__}: {first_line(error)[:300]}"
