"""What one block of the GPU's attention computes: a few tokens of one sequence, for one key-value head."""

from dataclasses import dataclass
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

_Lanes = tuple[Array, Array | bool]  # indices `[1, n]`, and which of them are real
_MASKED = -1e30
_LOG2_E = 1.4426950408889634
_LARGEST_TOTAL = 2.0**80  # of weights under a fixed peak. Times any value, it is still finite.


class _Softmax(NamedTuple):
    """A running softmax for each row."""

    peak: Array  # the logarithm to base 2 of the number by which the weights are divided
    total: Array  # of the weights
    out: Array  # the weighted sum of the values


def _lanes(start: int, stop: int) -> _Lanes:
    """Returns the indices of a range, padded to a power of two, as Triton's blocks must be."""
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
    head = pl.program_id(0)
    split = pl.program_id(2)
    index = pl.num_programs(1) - 1 - pl.program_id(1)  # a prompt's last tiles have the most keys, so they start first
    sequence, token, count = (tiles_ref[i, index] for i in range(3))
    group = layer.queries_per_kv
    padded_group = pl.next_power_of_2(group)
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
        first_position = positions_ref[token]
        positions = first_position + jnp.minimum(offset, count - 1)
        last_position = first_position + count - 1
        tile = _Tile(
            layer=layer,
            blocks=blocks,
            page_size=page_size,
            interpret=interpret,
            cache_ref=cache_ref,
            table_ref=table_ref,
            sequence=sequence,
            head=head,
            q=q,
            key_pieces=key_pieces,
            value_piece=(value_lanes, value_real),
            first_position=first_position,
            last_position=last_position,
            positions=positions,
            first_keys=first_visible(positions, layer),
        )
        peak, total, out = tile.attend(split)

        out = out * (1 / jnp.where(total > 0, total, 1))[:, None]
        place += split * len(q_ref)
        plgpu.store(out_ref.at[place, value_lanes], out.astype(out_ref.dtype), mask=real & value_real)
        plgpu.store(weight_ref.at[place], ((peak + jnp.log2(total)) / _LOG2_E)[:, None], mask=real)


@dataclass(frozen=True, kw_only=True)
class _Tile:
    """A tile's queries, and the loops over its keys. A row is one query head of one token."""

    layer: Attention
    blocks: Blocks
    page_size: int
    interpret: bool
    cache_ref: Any
    table_ref: Any
    sequence: Array
    head: Array  # of keys and values
    q: list[Array]  # [rows, lanes] for each piece of a key, in the type of the products
    key_pieces: list[_Lanes]
    value_piece: _Lanes
    first_position: Array
    last_position: Array
    positions: Array  # [rows, 1]
    first_keys: Array  # [rows, 1]: the first position that each row sees

    @property
    def _is_local(self) -> bool:
        return bool(self.layer.window or self.layer.chunk)

    def attend(self, split: Array) -> _Softmax:
        """Returns the softmax over one of the `blocks.splits` shares of the keys."""
        begin, common_begin, common_end, end = self._key_blocks(split)
        rows = len(self.positions)
        value_lanes, _ = self.value_piece
        zeros = jnp.zeros(rows, jnp.float32)
        state = empty = _Softmax(zeros + _MASKED, zeros, jnp.zeros((rows, value_lanes.size), jnp.float32))
        if self.blocks.is_long:
            state = self._loop(begin, common_begin, state, masked=True)
            state = self._long_loop(common_begin, common_end, state)
            is_in_range = state.total.max() < _LARGEST_TOTAL  # or the last loop starts over
            state = jax.tree.map(partial(jnp.where, is_in_range), state, empty)
            begin = jnp.where(is_in_range, common_end, begin)
        elif rows > FEW_ROWS:  # fewer are bound by reading, and not by arithmetic
            if self._is_local:
                state = self._loop(begin, common_begin, state, masked=True)
            state = self._loop(common_begin, common_end, state, masked=False)
            begin = common_end
        return self._loop(begin, end, state, masked=True)

    def _key_blocks(self, split: Array) -> tuple[Array, Array, Array, Array]:
        """Returns four bounds in blocks of keys, in rising order.

        The outer two enclose the share. The inner two enclose what all the tile's tokens see, which needs no mask.
        """
        keys = self.blocks.keys
        splits = self.blocks.splits
        begin = lax.div(first_visible(self.first_position, self.layer), keys)
        end = lax.div(self.last_position, keys) + 1
        share = lax.div(end - begin + splits - 1, splits)
        begin += split * share  # in this form the compiler sees that it is not negative, which saves registers
        end = jnp.maximum(begin, jnp.minimum(begin + share, end))
        common_begin = begin
        if self._is_local:
            first_common_key = first_visible(self.last_position, self.layer)
            common_begin = jnp.clip(lax.div(first_common_key + keys - 1, keys), begin, end)
        if self.blocks.is_long:  # the first of those gives each row its peak
            common_begin = jnp.minimum(common_begin + 1, end)
        common_end = jnp.clip(lax.div(self.first_position + 1, keys), common_begin, end)
        return begin, common_begin, common_end, end

    def _loop(self, begin: Array, end: Array, state: _Softmax, masked: bool) -> _Softmax:
        return lax.fori_loop(begin, end, lambda i, state: self._add_keys(i, self._start_row(i), state, masked), state)

    def _long_loop(self, begin: Array, end: Array, state: _Softmax) -> _Softmax:
        """Adds keys that need no mask, and looks each page up a turn ahead, so that all the stages can go to its keys.

        bfloat16 keeps the peak. It has the range for weights far above 1, so a peak that is too low costs no precision.
        """
        keep_peak = self.q[0].dtype == jnp.bfloat16

        def turn(i: Array, carry: tuple[_Softmax, Array]) -> tuple[_Softmax, Array]:
            state, start_row = carry
            ahead = self._start_row(jnp.minimum(i + 1, end - 1))
            return self._add_keys(i, start_row, state, masked=False, keep_peak=keep_peak), ahead

        state, _ = lax.fori_loop(begin, end, turn, (state, self._start_row(jnp.minimum(begin, end - 1))))
        return state

    def _start_row(self, i: Array) -> Array:
        """Returns where block i of the sequence's keys starts in the cache."""
        keys = self.blocks.keys
        page = self.table_ref[self.sequence, lax.div(i * keys, self.page_size)]
        return page * self.page_size + lax.rem(i * keys, self.page_size)

    def _add_keys(self, i: Array, start_row: Array, state: _Softmax, masked: bool, keep_peak: bool = False) -> _Softmax:
        """Adds block i of the sequence's keys to the running softmax."""
        layer = self.layer
        keys = self.blocks.keys
        dtype = self.q[0].dtype
        multiply = partial(lax.dot_general, precision=precision(self.q[0]), preferred_element_type=jnp.float32)
        factor = (layer.softcap or layer.scale) * _LOG2_E
        cache_rows = start_row + jnp.arange(keys)[:, None]
        written = i * keys + jnp.arange(keys)[:, None] <= self.last_position if masked else True

        def read(lanes: Array, is_real: Array | bool) -> Array:
            return _load(self.cache_ref.at[cache_rows, lanes], written & is_real).astype(dtype)

        k = [read(self.head * layer.key_size + lanes, is_real) for lanes, is_real in self.key_pieces]
        scores = reduce(jnp.add, (multiply(*pair, (((1,), (1,)), ((), ()))) for pair in zip(self.q, k)))
        if layer.softcap:
            scores = jnp.tanh(scores * (layer.scale / layer.softcap))
        if masked:
            places = i * keys + jnp.arange(keys)[None]
            visible = places <= self.positions
            if self._is_local:
                visible &= places >= self.first_keys
            scores = jnp.where(visible, scores, -jnp.inf)
        peak, total, out = state
        if not keep_peak:
            peak = jnp.maximum(peak, scores.max(1) * factor)
            decay = jnp.exp2(state.peak - peak)
            total *= decay
            out *= decay[:, None]
        weights = _exp2(scores, factor, -peak[:, None], self.interpret)
        first_value = layer.kv_heads * layer.key_size + self.head * layer.value_size
        value_lanes, value_real = self.value_piece
        v = k[0] if layer.values_in_keys else read(first_value + value_lanes, value_real)
        out += multiply(weights.astype(dtype), v, (((1,), (0,)), ((), ())))
        return _Softmax(peak, total + weights.sum(1), out)
