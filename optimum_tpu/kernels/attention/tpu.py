"""JAX's ragged paged attention kernel, with every head shape fitted to the few that it takes.

The cache has slots that are a multiple of 128 wide, keys and values in turn. Narrow heads share a slot: each query is
zero outside its own head's lanes, and takes only those lanes of the result.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from optimum_tpu.arithmetic import ceil_div, next_power_of_two, round_up
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.retention import LARGEST_PAGE
from optimum_tpu.graph.splits import LANES
from optimum_tpu.kernels.attention.tpu_blocks import KEYS, VMEM_LIMIT, Blocks
from optimum_tpu.kernels.attention.tpu_steps import decodes_alone, prompts_alone, visible_pages
from optimum_tpu.kernels.protocol import Extras, Target
from optimum_tpu.slices import vmem_bytes

NAME = "TPU kernel"
# A sequence pays for a whole block of queries, however few of them are its own, and reads all its keys for each block.
# So decoding takes small blocks, and a prompt large ones.
_DECODE_QUERIES = 32
_PROMPT_QUERIES = 256
_FEWEST_QUERIES = 16


@dataclass(frozen=True)
class _HeadSlots:
    """How a layer's key-value heads are padded and paired into the slots that the kernel takes for its heads."""

    count: int
    together: int  # in one of the kernel's blocks
    heads: int  # in each slot
    group: int  # of query heads for each of those, padded
    head_size: int  # padded

    @classmethod
    def of(cls, layer: Attention) -> "_HeadSlots":
        size = max(layer.key_size, layer.value_size)
        group = layer.queries_per_kv
        heads = 2 if size <= LANES // 2 and layer.kv_heads > 1 else 1
        itemsize = layer.stored_dtype.itemsize
        per_tile = 16 // itemsize
        count = max(ceil_div(layer.kv_heads, heads), 2 // itemsize)  # the slots must fill words of 32 bits
        count = next_power_of_two(count) if count < per_tile else round_up(count, per_tile)
        # The kernel takes one tile of slots at a time only if their query heads fill whole tiles, or number eight.
        queries = per_tile * heads * group
        if count > per_tile and queries % (32 // layer.dtype.itemsize) and queries != 8:
            group += 1
        return cls(count, min(count, per_tile), heads, group, round_up(size, LANES // heads))


def serves(layer: Attention) -> bool:
    if layer.sinks or layer.alibi or layer.selected or layer.values_in_keys:
        return False
    if layer.chunk and layer.chunk % LARGEST_PAGE:  # a chunk becomes a sequence, which starts with a page
        return False
    is_narrow = max(layer.key_size, layer.value_size) <= LANES
    if layer.cache_dtype:  # only if no further padding eats the saving
        return is_narrow and row_shape(layer) == row_shape(replace(layer, cache_dtype=None))
    # The kernel reads a wider slot only if it is the only one, and has 16 bits to a number.
    return is_narrow or (layer.kv_heads == 1 and layer.dtype.itemsize == 2)


def row_shape(layer: Attention) -> tuple[int, ...]:
    slots = _HeadSlots.of(layer)
    return (2 * slots.count, slots.heads * slots.head_size)


def _padded(x: Array, slots: _HeadSlots) -> Array:
    """Turns `[T, kv_heads, ..., D]` into `[T, slots, heads in each, ..., head size]`."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, slots.count * slots.heads - x.shape[1])
    padding[-1] = (0, slots.head_size - x.shape[-1])
    x = jnp.pad(x, padding)
    return x.reshape(len(x), slots.count, slots.heads, *x.shape[2:])


def rows(k: Array, v: Array, layer: Attention) -> Array:
    slots = _HeadSlots.of(layer)
    return jnp.stack([_padded(k, slots), _padded(v, slots)], 2).reshape(len(k), *row_shape(layer))


def blocks_for(layer: Attention, vmem: int, queries: int = _PROMPT_QUERIES) -> Blocks:
    """Returns the largest blocks, of up to `queries` queries, that leave room in `vmem` bytes."""
    slots = _HeadSlots.of(layer)
    together = slots.together
    width = slots.heads * slots.head_size

    def bytes_of(blocks: Blocks) -> int:
        slot_rows = blocks.queries * slots.heads * slots.group
        pages = 2 * blocks.keys * 2 * together * width * layer.stored_dtype.itemsize  # two buffers
        # Two buffers of each, and the sums.
        queries_and_results = together * slot_rows * width * (4 * layer.dtype.itemsize + 4)
        softmax_state = 2 * together * slot_rows * LANES * 4
        temporaries = 4 * blocks.keys * (slot_rows + width) * 4  # one slot's scores, keys and values in float32
        return pages + queries_and_results + softmax_state + temporaries

    return Blocks(queries, KEYS).shrunk(bytes_of, vmem, _DECODE_QUERIES, _FEWEST_QUERIES)


def _kernel(q: Array, cache: Array, batch: Batch, layer: Attention, target: Target, queries: int) -> Array:
    """Runs the kernel on q `[T, query heads, slot width]`, in blocks of up to `queries` tokens."""
    page_size = cache.shape[1]
    vmem = vmem_bytes(target.device_kind)
    blocks = blocks_for(layer, vmem, queries)
    scale = 1.0 if layer.cache_dtype else None  # given a scale, the kernel widens 8 bits before it multiplies
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        return ragged_paged_attention(
            q,
            cache,
            batch.lengths,
            batch.table,
            batch.starts,
            batch.count,
            sm_scale=layer.scale,
            sliding_window=layer.window,
            soft_cap=layer.softcap,
            k_scale=scale,
            v_scale=scale,
            num_kv_pages_per_block=max(1, min(blocks.keys // page_size, batch.table.shape[1])),
            num_queries_per_block=min(blocks.queries, len(q)),
            vmem_limit_bytes=int(vmem * VMEM_LIMIT),
        )


@partial(jax.jit, static_argnames=("layer", "target"))
def attend(q: Array, cache: Array, batch: Batch, extras: Extras, layer: Attention, target: Target) -> Array:
    """Turns q `[T, heads, D]` into `[T, heads, Dv]`. Its padding rows may come out as anything, NaN included."""
    tokens = len(q)
    slots = _HeadSlots.of(layer)
    own = jnp.eye(slots.heads, dtype=bool)[:, None, :, None]
    group = layer.queries_per_kv
    q = q.reshape(tokens, layer.kv_heads, group, layer.key_size)
    q = _padded(jnp.pad(q, [(0, 0), (0, 0), (0, slots.group - group), (0, 0)]), slots)
    q = jnp.where(own, q[..., None, :], 0)  # [T, slots, heads in each, group, heads in each, head size]
    flat = q.reshape(tokens, -1, cache.shape[-1])
    batch = visible_pages(batch, cache.shape[1], layer)
    if tokens <= _PROMPT_QUERIES:
        out = _kernel(flat, cache, batch, layer, target, _DECODE_QUERIES)
    else:
        decoded = _kernel(flat, cache, decodes_alone(batch), layer, target, _DECODE_QUERIES)
        prefilled = _kernel(flat, cache, prompts_alone(batch), layer, target, _PROMPT_QUERIES)
        out = jnp.where(jnp.arange(tokens)[:, None, None] < batch.decodes, decoded, prefilled)
    out = jnp.where(own, out.reshape(q.shape), 0).sum(-2).reshape(tokens, -1, slots.group, slots.head_size)
    return out[:, : layer.kv_heads, :group, : layer.value_size].reshape(tokens, layer.heads, -1)
