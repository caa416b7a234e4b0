"""Our own TPU kernel, for the layers that JAX's cannot serve. It was interpreted and lowered, and never compiled.

This file sizes the blocks, lays the queries out and launches. `tpu_flat_kernel` is what runs on the chip.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optimum_tpu.arithmetic import next_power_of_two, round_up
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.splits import LANES
from optimum_tpu.kernels.attention.tpu_bands import Bands, keys_and_values, row_shape, rows
from optimum_tpu.kernels.attention.tpu_blocks import KEYS, VMEM_LIMIT, Blocks
from optimum_tpu.kernels.attention.tpu_flat_kernel import Kernel, Ref, fewest_queries
from optimum_tpu.kernels.protocol import Extras, Target
from optimum_tpu.slices import vmem_bytes

__all__ = ["NAME", "attend", "keys_and_values", "row_shape", "rows", "serves"]
NAME = "flat TPU kernel"
# A row is one query head of one token. Keys are read again for each block, and a v6e needs 560 rows to hide that.
_ROWS = 1024
_ENOUGH_ROWS = 256
_MOST_QUERIES = 512  # since a short prompt pays for a whole block


def serves(layer: Attention) -> bool:
    return not layer.selected


def blocks_for(layer: Attention, vmem: int) -> Blocks:
    """Returns the largest blocks that leave room in `vmem` bytes."""
    bands = Bands.of(layer)
    group = layer.queries_per_kv
    widths = bands.keys.width + bands.values.width

    def bytes_of(blocks: Blocks) -> int:
        rows = blocks.queries * group
        pages = 2 * blocks.keys * bands.width * layer.stored_dtype.itemsize  # two buffers
        queries_and_results = 2 * bands.heads * rows * widths * layer.dtype.itemsize  # two buffers of each
        sinks_and_slopes = 2 * bands.heads * rows * (layer.sinks + layer.alibi) * LANES * 4
        softmax_state = bands.heads * rows * (2 * LANES + bands.values.width) * 4
        temporaries = blocks.keys * (4 * rows + 2 * widths) * 4  # one head's scores, keys and values in float32
        return pages + queries_and_results + sinks_and_slopes + softmax_state + temporaries

    fewest = fewest_queries(layer)
    queries = max(fewest, min(_ROWS // next_power_of_two(group), _MOST_QUERIES))
    return Blocks(queries, KEYS).shrunk(bytes_of, vmem, _ENOUGH_ROWS // group, fewest)


def _launch(q: Array, cache: Array, batch: Batch, extras: Extras, layer: Attention, blocks: Blocks, vmem: int) -> Array:
    """Turns q `[kv_heads, rows, key lanes]` into `[kv_heads, rows, value lanes]`."""
    bands = Bands.of(layer)
    page_size = cache.shape[1]
    rows = blocks.queries * layer.queries_per_kv

    def kernel(*refs: Ref) -> None:
        Kernel(layer, pl.program_id(0), pl.program_id(1) * blocks.queries, *refs).compute()

    def for_each_row(x: Array) -> Array:
        tiled = jnp.tile(x.astype(jnp.float32).reshape(layer.kv_heads, -1), (1, blocks.queries))
        return jnp.broadcast_to(tiled[..., None], (layer.kv_heads, rows, LANES))

    def block_of(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((bands.heads, rows, width), lambda band, block, *_: (band, block, 0))

    scalars = (batch.positions, batch.owners, batch.starts, batch.table.reshape(-1))
    per_head = {name: for_each_row(x) for name, x in extras.items()}
    same_for_all_blocks = pl.BlockSpec((bands.heads, rows, LANES), lambda band, *_: (band, 0, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((*q.shape[:2], bands.values.width), q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(bands.count, q.shape[1] // rows),
            in_specs=[
                block_of(bands.keys.width),
                dict.fromkeys(per_head, same_for_all_blocks),
                pl.BlockSpec(memory_space=pl.ANY),
            ],
            out_specs=block_of(bands.values.width),
            scratch_shapes=[
                pltpu.VMEM((2, blocks.keys // page_size, page_size, bands.width), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((1,), jnp.int32),
                pltpu.VMEM((bands.heads, rows, LANES), jnp.float32),
                pltpu.VMEM((bands.heads, rows, LANES), jnp.float32),
                pltpu.VMEM((bands.heads, rows, bands.values.width), jnp.float32),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary", "arbitrary"), vmem_limit_bytes=int(vmem * VMEM_LIMIT)
        ),
        name="flat_paged_attention",
    )(*scalars, q, per_head, cache)


def _no_larger_than_needed(blocks: Blocks, layer: Attention, batch: Batch, page_size: int) -> Blocks:
    """Cuts the blocks down to the step's tokens, and to the pages that one token can see."""
    seen = batch.table.shape[1] * page_size
    if reach := layer.window or layer.chunk:
        seen = min(seen, reach + page_size)
    return Blocks(
        queries=min(blocks.queries, round_up(len(batch.positions), fewest_queries(layer))),
        keys=round_up(min(blocks.keys, seen), max(page_size, LANES)),
    )


@partial(jax.jit, static_argnames=("layer", "target"))
def attend(q: Array, cache: Array, batch: Batch, extras: Extras, layer: Attention, target: Target) -> Array:
    """Turns q `[T, heads, D]` into `[T, heads, Dv]`."""
    tokens = len(q)
    bands = Bands.of(layer)
    vmem = vmem_bytes(target.device_kind)
    blocks = _no_larger_than_needed(blocks_for(layer, vmem), layer, batch, cache.shape[1])

    def in_its_lanes(x: Array, head: int) -> Array:
        before = bands.keys.offset(head)
        after = bands.keys.width - before - layer.key_size
        return jnp.pad(x, [(0, 0), (0, -tokens % blocks.queries), (0, 0), (before, after)])

    def from_its_lanes(x: Array, head: int) -> Array:
        return x[:, :tokens, :, bands.values.offset(head) :][..., : layer.value_size]

    q = q.reshape(tokens, bands.count, bands.heads, -1, layer.key_size).transpose(1, 2, 0, 3, 4)
    q = jnp.stack([in_its_lanes(q[:, head], head) for head in range(bands.heads)], 1)  # [bands, heads, T, group, lanes]
    out = _launch(q.reshape(layer.kv_heads, -1, bands.keys.width), cache, batch, extras, layer, blocks, vmem)
    out = out.reshape(*q.shape[:-1], bands.values.width)
    out = jnp.stack([from_its_lanes(out[:, head], head) for head in range(bands.heads)], 1)
    return out.transpose(2, 0, 1, 3, 4).reshape(tokens, layer.heads, layer.value_size)
