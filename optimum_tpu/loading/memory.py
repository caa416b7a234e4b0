"""Shares out each device's memory, and fixes the limits that follow. Loading and `plan` use the same arithmetic."""

from dataclasses import dataclass

from optimum_tpu.engine.limits import Limits
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.graph import state
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.protocol import Runtime


@dataclass(frozen=True)
class _Defaults:
    min_step_tokens: int
    max_step_tokens: int
    max_batch_size: int
    page_size: int
    cache_tokens: int | None = None
    search_bits: int = 1  # a GPU tries several thresholds in one read of the scores, where a CPU makes a copy for each


_DEFAULTS = {
    "cpu": _Defaults(1, 512, 32, 16, cache_tokens=16384),
    "gpu": _Defaults(1, 2048, 256, 64, search_bits=2),
    "tpu": _Defaults(16, 2048, 256, 128),
}
_LARGEST_PAGE = 256
_TABLE_ENTRIES = 2**17  # the TPU kernel keeps the page table in scalar memory
_SLACK = 0.04  # of the memory, for compiled code and fragmentation
_TOKENS_PER_SEQUENCE = 128  # a batch so large that its sequences would get less of the cache only preempts itself


@dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    free: int
    weights: int
    workspace: int  # a step's temporaries and the sampler's state
    per_token: int

    @property
    def cache_tokens(self) -> int:
        """The most that fit."""
        return max(0, self.free - self.weights - self.workspace) // self.per_token


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def measure(parts: Parts, runtime: Runtime, options: LoadOptions) -> Memory:
    defaults, free = _DEFAULTS[runtime.platform], runtime.free_bytes()
    widest = max(node.nbytes() for node in parts.layers.body if node.token_dim is not None and node.op != "expand")
    layers = 4 * widest * (options.max_step_tokens or defaults.max_step_tokens)
    # Two rows of state for each sequence, and four of scores, in float32.
    sampler = 6 * 4 * parts.head.outputs[0].shape[1] * (options.max_batch_size or defaults.max_batch_size)
    workspace = layers + sampler + int(free * _SLACK)
    return Memory(free, parts.weight_bytes, workspace, state.token_bytes(parts.layers, runtime.layout))


def choose_limits(parts: Parts, memory: Memory, runtime: Runtime, options: LoadOptions, context: int) -> Limits:
    """`context` is the longest sequence that the model allows."""
    defaults, fitting = _DEFAULTS[runtime.platform], memory.cache_tokens
    needed = max(options.cache_tokens or 0, options.max_total_tokens or 0) or min(context, _LARGEST_PAGE)
    if options.cache_tokens and options.cache_tokens < (options.max_total_tokens or 0):
        raise InvalidInputError("cache_tokens must be at least max_total_tokens, or the longest sequence cannot run")
    if fitting < needed:
        raise DeviceError(
            f"the model does not fit: each of {runtime.devices} {runtime.device_kind} devices has "
            f"{gibibytes(memory.free)} free, and needs {gibibytes(memory.weights)} for weights, "
            f"{gibibytes(memory.workspace)} to work in and {gibibytes(needed * memory.per_token)} to cache {needed} "
            'tokens. Use more devices, quantize="int8" or smaller limits, or close another model'
        )
    # Rounded down, so that a few bytes more or less free do not change the shapes and miss the compile cache.
    fitting -= fitting % (1 << max(0, fitting.bit_length() - 6))
    cache = options.cache_tokens or max(needed, min(fitting, defaults.cache_tokens or fitting))
    longest = options.max_total_tokens or min(context, cache)
    page_size = defaults.page_size
    while page_size < _LARGEST_PAGE and longest > page_size * 512:
        page_size *= 2
    pages_per_sequence = -(-longest // page_size)
    most = _TABLE_ENTRIES // pages_per_sequence if runtime.platform == "tpu" else cache
    if (options.max_batch_size or 0) > most and runtime.platform == "tpu":
        raise InvalidInputError(f"max_batch_size can be at most {most} on a TPU unless max_total_tokens is lower")
    batch = options.max_batch_size or min(defaults.max_batch_size, most, max(8, cache // _TOKENS_PER_SEQUENCE))
    pages = max(cache // page_size, pages_per_sequence)
    if not options.cache_tokens:
        pages = min(pages, max(batch, defaults.max_batch_size) * pages_per_sequence)
    step = options.max_step_tokens or min(max(defaults.max_step_tokens, batch), pages * page_size)
    return Limits(
        vocab_size=parts.vocab_size,
        max_total_tokens=longest,
        max_batch_size=min(batch, step),
        max_step_tokens=step,
        page_size=page_size,
        pages=pages,
        devices=runtime.devices,
        min_step_tokens=defaults.min_step_tokens,
        search_bits=defaults.search_bits,
    )
