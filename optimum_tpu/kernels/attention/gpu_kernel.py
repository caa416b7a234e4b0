"""What one block of the GPU's attention computes: a few tokens of one sequence, for one key-value head."""

from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from optimum_tpu.graph.mixing import Attention
from optimum_tpu.kernels.attention.gpu_blocks import FEW_ROWS, Blocks
from optimum_tpu.kernels.attention.portable import first_visible
from optimum_tpu.kernels.products import precision

_MASKED = -1e30
_LOG2_E = 1.4426950408889634
_LARGEST_TOTAL = 2.0**80  # of weights under a fixed peak. Times any value, it is still finite.


class _Softmax(NamedTuple):
    """A running softmax for each row."""

    peak: Array  # the logarithm to base 2 of the number by which the weights are divided
    total: Array  # of the weights
    out: Array  # the weighted sum of the values


def _lanes(start: int, stop: int) -> tuple[Array, Array | bool]:
    """Returns `[1, n]` indices for a range, and which of them are real. Triton's blocks are powers of two."""
    lanes = start + jnp.arange(max(16, pl.next_power_of_2(stop - start)))[None]
    return lanes, True if lanes.size == stop - start else lanes < stop


def _key_pieces(layer: Attention) -> list[tuple[int, int]]:
    """Returns where a key's pieces start and stop. A value is a piece, and two spare a key of 192 its padding."""
    cut = layer.value_size if layer.values_in_keys else max(128, pl.next_power_of_2(layer.key_size + 1) // 2)
    return [(0, cut), (cut, layer.key_size)] if cut < layer.key_size else [(0, layer.key_size)]


def _load(ref: Any, mask: Array | bool) -> Array:
    """Loads a block, with zeros where `mask` is False. A plain True stands for no mask."""
    return plgpu.load(ref) if isinstance(mask, bool) else plgpu.load(ref, mask=mask, other=0.0)


def _exp2(x: Array, factor: float, shift: Array, interpret: bool) -> Array:
    """Computes `2 ** (x * factor + shift)` in two instructions. XLA fuses none and keeps denormals, and takes six."""
    if interpret:
        return jnp.exp2(x * factor + shift)
    (result,) = plgpu.elementwise_inline_asm(
        "fma.rn.f32 $0, $1, $2, $3; ex2.approx.ftz.f32 $0, $0;",
        args=jnp.broadcast_arrays(x, factor, shift),
        constraints="=f,f,f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
    )
    return result


def kernel(*refs: Any, layer: Attention, page_size: int, blocks: Blocks, interpret: bool) -> None:
    """Computes a tile of tokens, with all their query heads, over one share of their keys."""
    q_ref, cache_ref, tiles_ref, positions_ref, table_ref = refs[:5]
    out_ref, weight_ref = refs[-2:]
    keys = blocks.keys
    head = pl.program_id(0)
    split = pl.program_id(2)
    tile = pl.num_programs(1) - 1 - pl.program_id(1)  # a prompt's last tiles have the most keys, so they start first
    sequence, token, count = (tiles_ref[i, tile] for i in range(3))
    group = layer.queries_per_kv
    padded_group = pl.next_power_of_2(group)
    multiply = partial(lax.dot_general, precision=precision(q_ref), preferred_element_type=jnp.float32)
    factor = (layer.softcap or layer.scale) * _LOG2_E
    # One instruction widens two numbers of 8 bits to float16, and none does so to bfloat16.
    dtype = jnp.float16 if layer.cache_dtype and layer.dtype.itemsize == 2 else q_ref.dtype

    @pl.when(count > 0)
    def _() -> None:
        row = jnp.arange(blocks.span * padded_group)[:, None]
        offset = lax.div(row, padded_group)  # of the row's token in the tile
        member = lax.rem(row, padded_group)  # of the group of query heads
        real = (offset < count) & (member < group)
        place = (token + offset) * layer.heads + head * group + member
        key_pieces = [_lanes(*piece) for piece in _key_pieces(layer)]
        value_lanes, value_real = _lanes(0, layer.value_size)
        q = [_load(q_ref.at[place, lanes], real & is_real).astype(dtype) for lanes, is_real in key_pieces]
        position = positions_ref[token]
        positions = position + jnp.minimum(offset, count - 1)
        last = position + count - 1
        first = first_visible(positions, layer)
        local = bool(layer.window or layer.chunk)

        def first_row(i: Array) -> Array:
            """Returns where block i of the sequence's keys starts in the cache."""
            return table_ref[sequence, lax.div(i * keys, page_size)] * page_size + lax.rem(i * keys, page_size)

        def add_keys(i: Array, start_row: Array, state: _Softmax, masked: bool, keep_peak: bool = False) -> _Softmax:
            cache_rows = start_row + jnp.arange(keys)[:, None]
            written = i * keys + jnp.arange(keys)[:, None] <= last if masked else True

            def read(lanes: Array, is_real: Array | bool) -> Array:
                return _load(cache_ref.at[cache_rows, lanes], written & is_real).astype(dtype)

            k = [read(head * layer.key_size + lanes, is_real) for lanes, is_real in key_pieces]
            scores = reduce(jnp.add, (multiply(*pair, (((1,), (1,)), ((), ()))) for pair in zip(q, k)))
            if layer.softcap:
                scores = jnp.tanh(scores * (layer.scale / layer.softcap))
            if masked:
                places = i * keys + jnp.arange(keys)[None]
                visible = (places <= positions) & (places >= first) if local else places <= positions
                scores = jnp.where(visible, scores, -jnp.inf)
            peak, total, out = state
            if not keep_peak:
                peak = jnp.maximum(peak, scores.max(1) * factor)
                decay = jnp.exp2(state.peak - peak)
                total *= decay
                out *= decay[:, None]
            weights = _exp2(scores, factor, -peak[:, None], interpret)
            first_value = layer.kv_heads * layer.key_size + head * layer.value_size
            v = k[0] if layer.values_in_keys else read(first_value + value_lanes, value_real)
            out += multiply(weights.astype(dtype), v, (((1,), (0,)), ((), ())))
            return _Softmax(peak, total + weights.sum(1), out)

        def loop(begin: Array, end: Array, state: _Softmax, masked: bool) -> _Softmax:
            return lax.fori_loop(begin, end, lambda i, state: add_keys(i, first_row(i), state, masked), state)

        def long_loop(begin: Array, end: Array, state: _Softmax) -> _Softmax:
            """Looks each page up a turn ahead, so that all the stages can go to its keys, and keeps the peak.

            bfloat16 has the range for weights far above 1, so a peak that is too low costs no precision.
            """

            def turn(i: Array, carry: tuple[_Softmax, Array]) -> tuple[_Softmax, Array]:
                state, start_row = carry
                ahead = first_row(jnp.minimum(i + 1, end - 1))
                return add_keys(i, start_row, state, masked=False, keep_peak=dtype == jnp.bfloat16), ahead

            return lax.fori_loop(begin, end, turn, (state, first_row(jnp.minimum(begin, end - 1))))[0]

        # In blocks of keys: this block's share, and the part of it that all the tile's tokens see, which needs no mask.
        begin = lax.div(first_visible(position, layer), keys)
        end = lax.div(last, keys) + 1
        share = lax.div(end - begin + blocks.splits - 1, blocks.splits)
        begin += split * share  # in this form the compiler sees that it is not negative, which saves registers
        end = jnp.maximum(begin, jnp.minimum(begin + share, end))
        common_begin = jnp.clip(lax.div(first_visible(last, layer) + keys - 1, keys), begin, end) if local else begin
        if blocks.is_long:  # the first of those gives each row its peak
            common_begin = jnp.minimum(common_begin + 1, end)
        common_end = jnp.clip(lax.div(position + 1, keys), common_begin, end)

        zeros = jnp.zeros(len(row), jnp.float32)
        state = empty = _Softmax(zeros + _MASKED, zeros, jnp.zeros((len(row), value_lanes.size), jnp.float32))
        if blocks.is_long:
            state = long_loop(common_begin, common_end, loop(begin, common_begin, state, masked=True))
            is_in_range = state.total.max() < _LARGEST_TOTAL  # or the last loop starts over
            state = jax.tree.map(partial(jnp.where, is_in_range), state, empty)
            begin = jnp.where(is_in_range, common_end, begin)
        elif len(row) > FEW_ROWS:  # fewer are bound by reading, and not by arithmetic
            if local:
                state = loop(begin, common_begin, state, masked=True)
            state = loop(common_begin, common_end, state, masked=False)
            begin = common_end
        peak, total, out = loop(begin, end, state, masked=True)

        out = out * (1 / jnp.where(total > 0, total, 1))[:, None]
        place += split * len(q_ref)
        plgpu.store(out_ref.at[place, value_lanes], out.astype(out_ref.dtype), mask=real & value_real)
        plgpu.store(weight_ref.at[place], ((peak + jnp.log2(total)) / _LOG2_E)[:, None], mask=real)
