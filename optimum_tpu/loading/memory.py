"""Shares out each device's memory, and fixes the limits that follow. Loading and `plan` use the same arithmetic."""

from dataclasses import dataclass

from optimum_tpu.arithmetic import ceil_div, next_power_of_two, round_down
from optimum_tpu.engine.limits import SLOTS_PER_SEQUENCE, Limits, Pace
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS
from optimum_tpu.errors import DeviceError, InvalidInputError
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes import state
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.graph.retention import LARGEST_PAGE
from optimum_tpu.loading.paging import Paging
from optimum_tpu.options import LoadOptions
from optimum_tpu.runtimes.protocol import Runtime
from optimum_tpu.slices import GENERATIONS


@dataclass(frozen=True)
class _Defaults:
    min_step_tokens: int
    max_step_tokens: int
    max_batch_size: int
    page_size: int
    gigabytes_per_second: float  # that a step reads on one device
    flops_per_byte: float  # that it computes in the time of reading one
    cache_tokens: int | None = None
    search_bits: int = 1


_DEFAULTS = {
    "cpu": _Defaults(
        min_step_tokens=1,
        max_step_tokens=512,
        max_batch_size=32,
        page_size=16,
        gigabytes_per_second=20,
        flops_per_byte=4,
        cache_tokens=16384,
    ),
    "gpu": _Defaults(  # measured on an H100
        min_step_tokens=1,
        max_step_tokens=2048,  # larger steps prefill no faster
        max_batch_size=256,
        page_size=64,
        gigabytes_per_second=2700,
        flops_per_byte=200,
        search_bits=2,  # it tries several thresholds in one read of the scores, where a CPU makes a copy for each
    ),
    "tpu": _Defaults(
        min_step_tokens=16,
        max_step_tokens=2048,
        max_batch_size=256,
        page_size=128,
        gigabytes_per_second=600,  # for a chip that is not among GENERATIONS
        flops_per_byte=160,
    ),
}
_TPU_EFFICIENCY = 0.7  # the share of a chip's published bandwidth that a step is assumed to reach
_TABLE_ENTRIES = 2**17  # the TPU kernel keeps the page table in scalar memory
_SLACK = 0.04  # of the memory, for compiled code and fragmentation
_TOKENS_PER_SEQUENCE = 128  # a batch so large that its sequences would get less of the cache only preempts itself
_USUAL_LENGTH = 2048  # of a sequence, by which memory is divided between pages and slots
_TOKENS_WITHOUT_ATTENTION = 2**22  # pages then hold nothing, and only name the prefixes that have been seen


@dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    free: int
    weights: int
    workspace: int  # a step's temporaries, and the sampler's history
    paging: Paging

    @property
    def per_token(self) -> int:
        """What a token takes in the pages of all layers."""
        return self.paging.token_bytes

    @property
    def per_slot(self) -> int:
        """One sequence's state in the recurrent layers."""
        return self.paging.layout.entry_bytes(None)

    @property
    def room(self) -> int:
        """What is left for pages and slots. It is negative if the model does not fit even without them."""
        return self.free - self.weights - self.workspace

    @property
    def state_held(self) -> int:
        """What the slots of one running sequence take up."""
        return SLOTS_PER_SEQUENCE * self.per_slot

    @property
    def state_traffic(self) -> int:
        """What a step moves for each sequence, whose state it reads and writes back."""
        return 2 * self.per_slot

    def cache_bytes(self, tokens: int, slots: int) -> int:
        return tokens * self.per_token + (slots + 1) * self.per_slot  # one more slot holds zeros

    def allocated(self, limits: Limits) -> int:
        """Returns the size of the arrays that an engine with these limits has for its pages and slots."""
        token_bytes = map(self.paging.layout.entry_bytes, self.paging.layout.pools)
        pages = sum(count * limits.page_size * size for count, size in zip(limits.pool_pages, token_bytes))
        return pages + self.cache_bytes(0, limits.state_slots)


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def measure(parts: Parts, runtime: Runtime, options: LoadOptions, context: int) -> Memory:
    defaults = _DEFAULTS[runtime.platform]
    step_tokens = options.max_step_tokens or defaults.max_step_tokens
    batch_size = options.max_batch_size or defaults.max_batch_size
    free = runtime.free_bytes()
    layout = state.find_layout(parts.layers, runtime.state)

    activations = (node for node in parts.layers.body if node.token_dim is not None and node.op is not Op.EXPAND)
    layers = 4 * max(node.nbytes for node in activations) * step_tokens
    longest = options.max_total_tokens or context
    layers += max(node.settings.scratch_bytes(step_tokens, longest) for node in parts.layers.find(Op.MIX))
    grouped = (x for x in parts.kernel_layers if isinstance(x, QuantizedProduct) and x.format.group)
    layers += max((x.inputs * x.outputs * x.dtype.itemsize for x in grouped), default=0)  # a large step may expand one
    sampler = 6 * 4 * parts.vocab_width * batch_size  # rows of 4 bytes a token: history, bias, logits, three scores
    return Memory(
        free=free,
        weights=parts.weight_bytes,
        workspace=layers + sampler + int(free * _SLACK),
        paging=Paging(layout, defaults.page_size, options.max_step_tokens or max(step_tokens, batch_size)),
    )


def choose_limits(parts: Parts, memory: Memory, runtime: Runtime, options: LoadOptions, context: int) -> Limits:
    """Returns the limits for a model whose longest sequence is `context`, or raises if it does not fit."""
    defaults = _DEFAULTS[runtime.platform]
    slots = _choose_slots(memory, runtime, options, context)
    cache_tokens = _choose_cache_tokens(memory, slots, runtime, options, context)
    paging = memory.paging
    fitting = min(context, cache_tokens) if options.cache_tokens else paging.default_longest(cache_tokens, context)
    longest = options.max_total_tokens or fitting
    page_size = paging.page_size(longest)
    pages_per_sequence = ceil_div(longest, page_size)
    batch_size = _choose_batch_size(cache_tokens, pages_per_sequence, runtime, options)
    if slots:
        batch_size = min(batch_size, slots // SLOTS_PER_SEQUENCE)
    pages = max(cache_tokens // page_size, pages_per_sequence)
    if options.cache_tokens:
        pools = paging.evenly(pages)
    else:
        most = paging.evenly(max(batch_size, defaults.max_batch_size) * pages_per_sequence)
        pools = list(map(min, paging.divide(cache_tokens, longest), most))
    step_tokens = options.max_step_tokens or min(paging.step_tokens, pages * page_size)
    return Limits(
        vocab_size=parts.vocab_size,
        max_total_tokens=longest,
        max_batch_size=min(batch_size, step_tokens),
        max_step_tokens=step_tokens,
        page_size=page_size,
        pool_pages=tuple(pools),
        tables=paging.layout.tables,
        devices=runtime.devices,
        min_step_tokens=defaults.min_step_tokens,
        search_bits=defaults.search_bits,
        state_slots=slots,
        hidden_size=parts.head.inputs[0].shape[1],
        pace=_pace(parts, memory, runtime, batch_size),
        max_drafts=min(options.max_drafts, MAX_DRAFTS),
    )


def _pace(parts: Parts, memory: Memory, runtime: Runtime, batch_size: int) -> Pace:
    defaults = _DEFAULTS[runtime.platform]
    chips = {x.device_kind: _TPU_EFFICIENCY * x.gigabytes_per_second / x.devices_per_chip for x in GENERATIONS}
    bytes_per_second = 1e9 * chips.get(runtime.device_kind, defaults.gigabytes_per_second)
    return Pace(
        weights=parts.step_bytes(batch_size) / bytes_per_second,
        per_sequence=(parts.token_flops / defaults.flops_per_byte + memory.state_traffic) / bytes_per_second,
        per_cached_token=memory.per_token / bytes_per_second,
    )


def _least_tokens(memory: Memory, options: LoadOptions, context: int) -> int:
    """Returns how many tokens the pages must hold."""
    if options.cache_tokens and options.cache_tokens < (options.max_total_tokens or 0):
        raise InvalidInputError("cache_tokens must be at least max_total_tokens, or the longest sequence cannot run")
    return options.cache_tokens or memory.paging.cost(_least_length(options, context))


def _least_length(options: LoadOptions, context: int) -> int:
    return options.max_total_tokens or min(context, LARGEST_PAGE)


def room_for_pages(memory: Memory, options: LoadOptions) -> int:
    """Returns the bytes that the fewest slots would leave, which may be negative."""
    return memory.room - memory.cache_bytes(0, _least_slots(memory, options))


def _least_slots(memory: Memory, options: LoadOptions) -> int:
    return SLOTS_PER_SEQUENCE * (options.max_batch_size or 1) if memory.per_slot else 0


def _choose_slots(memory: Memory, runtime: Runtime, options: LoadOptions, context: int) -> int:
    """Returns slots for as many sequences of a usual length as the memory holds, so that they run out with the pages.

    Those that a smaller batch leaves over keep snapshots, without which the prefix cache could not use its pages. But a
    caller who sets `cache_tokens` wants the rest of the memory left free, and gets slots for the batch alone.
    """
    if not memory.per_slot:
        return 0
    least_tokens = _least_tokens(memory, options, context)
    beside_least_pages = (memory.room - memory.cache_bytes(least_tokens, 0)) // memory.state_held
    if options.cache_tokens:
        wanted = options.max_batch_size or _useful_batch_size(options.cache_tokens)
    else:
        usual_length = min(_USUAL_LENGTH, options.max_total_tokens or context)
        wanted = memory.room // (memory.state_held + sum(memory.paging.layout.kept_bytes(usual_length)))
    sequences = min(wanted, beside_least_pages, _DEFAULTS[runtime.platform].max_batch_size)
    return max(SLOTS_PER_SEQUENCE * _rounded(max(0, sequences)), _least_slots(memory, options))


def _choose_cache_tokens(memory: Memory, slots: int, runtime: Runtime, options: LoadOptions, context: int) -> int:
    needed = _least_tokens(memory, options, context)
    if memory.cache_bytes(needed, slots) > memory.room:
        tokens = options.cache_tokens or _least_length(options, context)
        states = f" and {slots} recurrent states" if slots else ""
        cache_could_shrink = memory.per_token and memory.room > 0 and not options.cache_dtype
        fewer_bits = 'quantize="int8" or "int4"' + (', cache_dtype="fp8_e4m3fn"' if cache_could_shrink else "")
        raise DeviceError(
            f"the model does not fit: each of {runtime.devices} {runtime.device_kind} devices has "
            f"{gibibytes(memory.free)} free, and needs {gibibytes(memory.weights)} for weights, "
            f"{gibibytes(memory.workspace)} to work in and {gibibytes(memory.cache_bytes(needed, slots))} to cache "
            f"{tokens} tokens{states}. Use more devices, {fewer_bits} or smaller limits, or close another model"
        )
    if options.cache_tokens:
        return options.cache_tokens
    if not memory.per_token:
        return max(needed, _TOKENS_WITHOUT_ATTENTION)
    fitting = _rounded((memory.room - memory.cache_bytes(0, slots)) // memory.per_token)
    return max(needed, min(fitting, _DEFAULTS[runtime.platform].cache_tokens or fitting))


def _rounded(count: int) -> int:
    """Rounds down by up to 3%, or a few bytes more or less free would change the shapes and miss the compile cache."""
    return round_down(count, max(1, next_power_of_two(count + 1) // 64))


def _useful_batch_size(cache_tokens: int) -> int:
    return max(8, cache_tokens // _TOKENS_PER_SEQUENCE)


def _choose_batch_size(cache_tokens: int, pages_per_sequence: int, runtime: Runtime, options: LoadOptions) -> int:
    most = _TABLE_ENTRIES // pages_per_sequence if runtime.platform == "tpu" else cache_tokens
    if not options.max_batch_size:
        return min(_DEFAULTS[runtime.platform].max_batch_size, most, _useful_batch_size(cache_tokens))
    if runtime.platform == "tpu" and options.max_batch_size > most:
        raise InvalidInputError(f"max_batch_size can be at most {most} on a TPU unless max_total_tokens is lower")
    return options.max_batch_size
