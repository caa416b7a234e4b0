"""The workloads of long contexts: how fast they run, how many fit, and what a smaller cache gains."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError
from optimum_tpu.loading.loaded import Loaded
from optimum_tpu.tools.bench.device import Rates
from optimum_tpu.tools.bench.engine import EngineWorkloads, Profiler
from optimum_tpu.tools.bench.request_sets import RequestSet
from optimum_tpu.tools.bench.results import Result
from optimum_tpu.tools.bench.subject import Subject


def long_context(platform: str) -> int:
    return 1024 if platform == "cpu" else 32768


def capacity(loaded: Loaded, context: int) -> Result:
    """Counts the long sequences that run together with no preemption, beside those that would if no page were freed."""
    engine = loaded.engine
    limits = engine.limits
    count = min(limits.sequences_held(context), limits.max_batch_size)
    # The first must still be decoding when the last prompt is done.
    new_tokens = min(context // 2, 2 * count * context // limits.max_step_tokens)
    prompts = RequestSet.uniform(count, context - new_tokens, new_tokens).random_prompts(limits.vocab_size)
    sizes = [0]
    before = engine.stats().preemptions
    engine.on_step = lambda report: sizes.append(report.sequences)
    engine.complete([Request(prompt.tolist(), new_tokens) for prompt in prompts])
    engine.on_step = None

    memory = loaded.blueprint.memory
    page_bytes = memory.allocated(limits) - memory.cache_bytes(0, limits.state_slots)
    plain_bytes = context * sum(memory.paging.layout.kept_bytes(1))
    peers = {"with every page kept": min(page_bytes / plain_bytes, limits.max_batch_size)} if plain_bytes else {}
    details = {"preemptions": float(engine.stats().preemptions - before)}
    return Result(f"sequences of {context} tokens at once", max(sizes), "sequences", peers, details=details)


def compare_caches(
    workload: str, subject: Subject, context: int, rates: Rates, profiler: Profiler | None
) -> list[Result]:
    """Loads the model with a smaller cache and with the one that it replaces, one after the other."""

    def figures(sequences: int, length: int, **how: Any) -> list[Result]:
        """Measures what the cache holds, and how fast a batch decodes from it."""
        with closing(subject.load(**how)) as loaded:
            limits = loaded.limits
            if limits.sequences_held(length) <= sequences:
                raise InvalidInputError(f"the cache does not hold more than {sequences} sequences of {length} tokens")
            decode = EngineWorkloads(loaded, rates, profiler).decode_after(sequences, length)
        return [Result("the cache holds", limits.cache_tokens, "tokens"), decode]

    if workload == "cache8":
        rounded = figures(8, context, cache_dtype="fp8_e4m3fn")
        unrounded = figures(8, context, cache_dtype=None)
        return _with_peers(rounded, "8 bits", unrounded, "unrounded")
    latent = figures(16, context // 8)
    expanded = figures(16, context // 8, latents=False)
    return _with_peers(latent, "latent", expanded, "expanded")


def _with_peers(results: list[Result], name: str, peers: list[Result], peer_name: str) -> list[Result]:
    return [
        replace(result, name=f"{name}, {result.name}", peers={peer_name: peer.value})
        for result, peer in zip(results, peers)
    ]
