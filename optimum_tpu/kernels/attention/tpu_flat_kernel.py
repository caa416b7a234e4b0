"""What one block of the flat TPU kernel computes: one band of heads, for a few of the step's tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.splits import LANES
from optimum_tpu.kernels.attention import portable
from optimum_tpu.kernels.attention.tpu_bands import Bands
from optimum_tpu.kernels.products import precision

Ref = Any  # to an array in one of the chip's memories
_TILE_ROWS = 16  # of 16-bit numbers
_MASKED = -1e30


def fewest_queries(layer: Attention) -> int:
    """Returns the fewest tokens whose rows fill whole tiles."""
    return _TILE_ROWS // gcd(_TILE_ROWS, layer.queries_per_kv)


def _wide(x: Array, width: int) -> Array:
    """Repeats `[rows, 128]` along the lanes."""
    return jnp.concatenate([x] * (width // LANES), 1)


class _Run(NamedTuple):
    """Adjacent tokens of one sequence, within one block of queries and one of the layer's chunks."""

    start: Array  # among the step's tokens
    stop: Array
    position: Array  # of the first
    first_key: Array  # that any of them sees
    stop_key: Array
    first_page: Array  # among the sequence's pages
    stop_page: Array
    table_start: Array  # of its sequence, in the flat table


@dataclass(frozen=True)
class Kernel:
    """Computes one band for one block of queries, run by run. Each block of keys is copied during the one before."""

    layer: Attention
    band: Array
    first_token: Array
    # In SMEM.
    positions: Ref
    owners: Ref
    starts: Ref
    table: Ref  # flat
    # Inputs and the output.
    q: Ref  # [heads, rows, key lanes]
    per_head: dict[str, Ref]  # sinks and slopes, as [heads, rows, 128]
    cache: Ref  # in HBM
    out: Ref  # [heads, rows, value lanes]
    # Scratch.
    buffers: Ref  # [2, pages, page size, band width]
    semaphores: Ref
    next_buffer: Ref  # [1], in SMEM: the one that is being filled
    peak: Ref  # [heads, rows, 128]
    total: Ref  # [heads, rows, 128]
    sums: Ref  # [heads, rows, value lanes]

    @property
    def queries(self) -> int:
        return self.q.shape[1] // self.layer.queries_per_kv

    @property
    def real_tokens(self) -> Array:
        return self.starts[self.starts.shape[0] - 1]

    def compute(self) -> None:
        @pl.when(self.first_token == 0)
        def start_the_first_copies() -> None:
            self.next_buffer[0] = 0
            self._start_run(self.first_token, 0)

        # A sink is a key with a fixed score and no value, so the running softmax simply starts from it.
        self.peak[...] = self.per_head["sinks"][...] if self.layer.sinks else jnp.full(self.peak.shape, _MASKED)
        self.total[...] = jnp.ones(self.total.shape, jnp.float32)
        self.sums[...] = jnp.zeros(self.sums.shape, jnp.float32)
        stop = jnp.minimum(self.first_token + self.queries, self.real_tokens)
        lax.while_loop(lambda token: token < stop, self._compute_run, self.first_token)
        for head in range(self.out.shape[0]):
            self.out[head] = (self.sums[head] / _wide(self.total[head], self.out.shape[2])).astype(self.out.dtype)

    def _run_from(self, token: Array) -> _Run:
        page_size = self.buffers.shape[2]
        pages_per_sequence = self.table.shape[0] // (self.starts.shape[0] - 1)
        owner = self.owners[token]
        position = self.positions[token]
        stop = jnp.minimum(self.starts[owner + 1], token - lax.rem(token, self.queries) + self.queries)
        if chunk := self.layer.chunk:
            stop = jnp.minimum(stop, token - lax.rem(position, chunk) + chunk)
        first_key = portable.first_visible(position, self.layer)
        stop_key = position + stop - token
        return _Run(
            start=token,
            stop=stop,
            position=position,
            first_key=first_key,
            stop_key=stop_key,
            first_page=lax.div(first_key, page_size),
            stop_page=pl.cdiv(stop_key, page_size),
            table_start=owner * pages_per_sequence,
        )

    def _each_copy(self, run: _Run, first_page: Array, buffer: Array | int, act: Callable[[Any], None]) -> None:
        """Starts or awaits the copies of a block of keys. Pages past the run's last are not copied."""
        _, pages, _, width = self.buffers.shape

        @pl.loop(0, jnp.minimum(pages, run.stop_page - first_page))
        def each_page(i: Array) -> None:
            page = self.table[run.table_start + first_page + i]
            is_only_band = width == self.cache.shape[2]
            lanes = slice(None) if is_only_band else pl.ds(pl.multiple_of(self.band * width, LANES), width)
            source = self.cache.at[page, :, lanes]
            act(pltpu.make_async_copy(source, self.buffers.at[buffer, i], self.semaphores.at[buffer]))

    def _start_run(self, token: Array, buffer: Array | int) -> None:
        run = self._run_from(token)
        self._each_copy(run, run.first_page, buffer, lambda copy: copy.start())

    def _compute_run(self, token: Array) -> Array:
        """Attends to all the keys of the run from `token` on, and returns the token with which the next starts."""
        run = self._run_from(token)
        pages = self.buffers.shape[1]

        @pl.loop(0, pl.cdiv(run.stop_page - run.first_page, pages))
        def each_block(block: Array) -> None:
            page = run.first_page + block * pages
            buffer = self.next_buffer[0]
            other = 1 - buffer
            self.next_buffer[0] = other
            is_last = page + pages >= run.stop_page
            pl.when(~is_last)(lambda: self._each_copy(run, page + pages, other, lambda copy: copy.start()))
            pl.when(is_last & (run.stop < self.real_tokens))(lambda: self._start_run(run.stop, other))
            self._each_copy(run, page, buffer, lambda copy: copy.wait())
            self._attend_in_fewest_rows(run, page, buffer)

        return run.stop

    def _attend_in_fewest_rows(self, run: _Run, page: Array, buffer: Array) -> None:
        """Attends in only the tiles of a run's own rows if it is as short as a decode, and else in the whole block."""
        few = fewest_queries(self.layer)
        group = self.layer.queries_per_kv
        whole = partial(self._attend, run, page, buffer, self.first_token, pl.Slice(0, self.queries * group))
        if few == self.queries:
            return whole()
        token = run.start - lax.rem(run.start, few)
        own_rows = pl.Slice(pl.multiple_of((token - self.first_token) * group, _TILE_ROWS), few * group)
        pl.when(run.stop <= token + few)(partial(self._attend, run, page, buffer, token, own_rows))
        pl.when(run.stop > token + few)(whole)

    def _attend(self, run: _Run, page: Array, buffer: Array, token: Array, rows: pl.Slice) -> None:
        """Adds the keys in a buffer, from `page` on, to the running softmax of some rows, from `token` on."""
        layer = self.layer
        bands = Bands.of(layer)
        _, pages, page_size, _ = self.buffers.shape
        keys = pages * page_size
        width = bands.values.width
        multiply = partial(lax.dot_general, precision=precision(self.q), preferred_element_type=jnp.float32)

        tokens = token + lax.broadcasted_iota(jnp.int32, (rows.size, LANES), 0) // layer.queries_per_kv
        positions = jnp.where((tokens >= run.start) & (tokens < run.stop), run.position + tokens - run.start, -1)
        key_positions = page * page_size + lax.broadcasted_iota(jnp.int32, (rows.size, keys), 1)
        distances = _wide(positions, keys) - key_positions
        visible = (distances >= 0) & (key_positions >= run.first_key)
        if layer.window:
            visible &= distances < layer.window
        # Stale rows, or another sequence's values, may hold NaN, which a weight of 0 lets through.
        is_written = page * page_size + lax.broadcasted_iota(jnp.int32, (keys, width), 0) < run.stop_key
        is_own = _wide(positions, width) >= 0

        for head in range(bands.heads):
            q = self.q[head, rows, :]
            k = self.buffers[buffer, :, :, bands.keys.read(head)]
            v = self.buffers[buffer, :, :, bands.values.read(head)]
            k = (k.astype(jnp.float32) if layer.cache_dtype else k).reshape(keys, -1).astype(q.dtype)
            v = jnp.where(is_written, v.astype(jnp.float32).reshape(keys, -1), 0).astype(q.dtype)
            scores = multiply(q, k, (((1,), (1,)), ((), ()))) * layer.scale
            if layer.softcap:
                scores = jnp.tanh(scores / layer.softcap) * layer.softcap
            if layer.alibi:
                scores -= _wide(self.per_head["slopes"][head, rows, :], keys) * distances.astype(jnp.float32)
            scores = jnp.where(visible, scores, -jnp.inf)
            peak = self.peak[head, rows, :]
            new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
            weights = jnp.exp(scores - _wide(new_peak, keys))
            decay = jnp.exp(peak - new_peak)
            values = multiply(weights.astype(v.dtype), v, (((1,), (0,)), ((), ())))
            self.peak[head, rows, :] = new_peak
            self.total[head, rows, :] = self.total[head, rows, :] * decay + weights.sum(1, keepdims=True)
            self.sums[head, rows, :] = self.sums[head, rows, :] * _wide(decay, width) + jnp.where(is_own, values, 0)
