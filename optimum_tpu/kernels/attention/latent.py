"""Latent attention as a `Mixer`, made of two paths of ordinary attention.

The absorbed form owns the cache, and computes decodes and short chunks. For a long chunk, the sequence's latents are
expanded into a scratch cache of keys and values, which lasts until that chunk has been computed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels.attention.mixer import PagedAttention, attention_mixers
from optimum_tpu.kernels.attention.portable import STRIP, first_visible
from optimum_tpu.kernels.attention.subsets import Subset
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.products import precision
from optimum_tpu.kernels.protocol import State, Target
from optimum_tpu.kernels.tiles import running_sum

Inputs = Mapping[str, Array]
_uninitialized = getattr(lax, "empty", jnp.zeros)  # the JAX that torch_xla uses is too old for it


@dataclass(frozen=True)
class _Scratch:
    """The size of the scratch cache."""

    layer: Attention  # with as many heads as it holds
    pages: int
    block: int  # pages that are expanded together


@dataclass(frozen=True)
class LatentMixer:
    absorbed: PagedAttention
    expanded: PagedAttention

    @property
    def name(self) -> str:
        return self.absorbed.name

    def serves(self, layer: LatentAttention) -> bool:
        return self.absorbed.serves(layer.absorbed)

    def state(self, layer: LatentAttention) -> StateSpec:
        return self.absorbed.state(layer.absorbed)

    def apply(self, layer: LatentAttention, inputs: Inputs, state: State, batch: Batch) -> tuple[Array, State]:
        (cache,) = state
        q = inputs["q"]
        k = inputs["k"]
        if layer.writes:
            cache = self.absorbed.write(layer.absorbed, cache, k, k[..., : layer.latent_size], batch)
        if not layer.reads:
            return jnp.zeros((len(q), layer.heads, layer.value_size), q.dtype), (cache,)
        may_only_decode = len(q) < 2 * len(batch.lengths)  # a bucket's steps fill more than half of it
        scratch = None if may_only_decode else self._scratch(layer, cache, batch)
        if scratch is None:
            return self._absorbed_form(layer, inputs, cache, batch), (cache,)
        return self._both_forms(layer, scratch, inputs, cache, batch), (cache,)

    def _scratch(self, layer: LatentAttention, cache: Array, batch: Batch) -> _Scratch | None:
        """Fits as many heads as it can into the layer's room, or returns None if this step cannot gain by expanding."""
        page_size = cache.shape[1]
        tokens = len(batch.positions)
        longest = batch.table.shape[1] * page_size
        room = layer.expanded_bytes(tokens, longest)
        wanted = layer.expanded_tokens(tokens, longest) // page_size

        def fitting_pages(group: Attention) -> int:
            return room // (page_size * self.expanded.state(group).entry.nbytes)

        divisors = (n for n in range(layer.heads, 0, -1) if layer.heads % n == 0)
        groups = [replace(layer.expanded, heads=n, kv_heads=n) for n in divisors]
        group = next((group for group in groups if fitting_pages(group) >= wanted), groups[-1])
        pages = min(wanted, fitting_pages(group))
        if not pages or not self.expanded.serves(group):
            return None
        return _Scratch(group, pages, block=min(pages, ceil_div(tokens, page_size)))

    @partial(jax.jit, static_argnames=("self", "layer"))
    def _absorbed_form(self, layer: LatentAttention, inputs: Inputs, cache: Array, batch: Batch) -> Array:
        """Attends over the cached latents, with the projections applied to the queries and to the result."""
        own, shared = jnp.split(inputs["q"], [layer.own_size], 2)
        q = jnp.concatenate([_product("thn,hnr->thr", own, inputs["key_up"]), shared], 2)
        extras = {name: inputs[name] for name in layer.optional_inputs}
        latents = self.absorbed.path.attend(q, cache, batch, extras, layer.absorbed, self.absorbed.target)
        return _product("thr,hvr->thv", latents, inputs["value_up"])

    @partial(jax.jit, static_argnames=("self", "layer", "scratch"))
    def _both_forms(
        self, layer: LatentAttention, scratch: _Scratch, inputs: Inputs, cache: Array, batch: Batch
    ) -> Array:
        """Expands the long chunks, as far as the scratch cache holds their sequences, and absorbs the others."""
        sizes = jnp.diff(batch.starts)
        is_long = sizes > max(1, layer.break_even)
        _, page_counts = _page_ranges(batch, layer, cache.shape[1])
        expands = is_long & (running_sum(jnp.where(is_long, page_counts, 0)) <= scratch.pages)

        short = Subset.of(batch, (sizes > 0) & ~expands)
        long = Subset.of(batch, expands)
        out = self._absorbed_form(layer, {**inputs, "q": inputs["q"][short.tokens]}, cache, short.batch)[short.places]

        def with_long_chunks(out: Array) -> Array:
            own_inputs = {**inputs, "q": inputs["q"][long.tokens]}
            result = self._expanded_form(layer, scratch, own_inputs, cache, long.batch)
            return jnp.where(expands[batch.owners, None, None], result[long.places], out)

        return lax.cond(expands.any(), with_long_chunks, lambda out: out, out)

    def _expanded_form(
        self, layer: LatentAttention, scratch: _Scratch, inputs: Inputs, cache: Array, batch: Batch
    ) -> Array:
        """Attends over expanded keys and values, for one group of heads after another.

        The sequences lie end to end in the scratch cache.
        """
        page_size = cache.shape[1]
        heads = scratch.layer.heads
        first_pages, page_counts = _page_ranges(batch, layer, page_size)
        stops = running_sum(page_counts)
        shifts = stops - page_counts - first_pages  # from a page's place in its sequence to that in the scratch cache
        page = jnp.arange(scratch.pages)
        owners = (page[:, None] >= stops[:-1]).sum(1)
        sources = batch.table[owners, jnp.clip(page - shifts[owners], 0, batch.table.shape[1] - 1)]
        table = jnp.clip(shifts[:, None] + jnp.arange(batch.table.shape[1]), 0, scratch.pages - 1)

        def attend(pages: Array, first_head: Array) -> tuple[Array, Array]:
            own = partial(lax.dynamic_slice_in_dim, start_index=first_head, slice_size=heads)
            key_up = own(inputs["key_up"])
            value_up = own(inputs["value_up"])

            def expand(i: Array, pages: Array) -> Array:
                """Fills block i. Both slices clamp their start, so the last block overlaps the one before."""
                cached = self._read(layer, cache, lax.dynamic_slice_in_dim(sources, i * scratch.block, scratch.block))
                latents, shared = jnp.split(cached, [layer.latent_size], 1)
                shared = jnp.broadcast_to(shared[:, None], (len(shared), heads, layer.shared_size))
                k = jnp.concatenate([_product("tr,hnr->thn", latents, key_up), shared], 2)
                rows = self.expanded.path.rows(k, _product("tr,hvr->thv", latents, value_up), scratch.layer)
                rows = rows.astype(pages.dtype).reshape(scratch.block, *pages.shape[1:])
                return lax.dynamic_update_slice_in_dim(pages, rows, i * scratch.block, 0)

            pages = lax.fori_loop(0, ceil_div(stops[-1], scratch.block), expand, pages)
            extras = {name: own(inputs[name]) for name in layer.optional_inputs}
            q = own(inputs["q"], axis=1)
            in_scratch = batch._replace(table=table)
            return pages, self.expanded.path.attend(q, pages, in_scratch, extras, scratch.layer, self.expanded.target)

        (row,) = self.expanded.state(scratch.layer).arrays
        empty = _uninitialized((scratch.pages, page_size, *row.shape), jax_dtype(row.dtype))
        _, groups = lax.scan(attend, empty, jnp.arange(0, layer.heads, heads))
        return jnp.moveaxis(groups, 0, 1).reshape(-1, layer.heads, layer.value_size)

    def _read(self, layer: LatentAttention, cache: Array, pages: Array) -> Array:
        """Returns `[tokens, latent_size + shared_size]` for all the tokens of these pages."""
        strips_in_page = cache.shape[1] // STRIP
        row_shape = cache.shape[2:]
        strips = (pages[:, None] * strips_in_page + jnp.arange(strips_in_page)).reshape(-1)
        rows = jnp.take(cache.reshape(-1, STRIP, *row_shape), strips, 0, mode="clip").reshape(-1, *row_shape)
        keys, _ = self.absorbed.path.keys_and_values(rows, layer.absorbed)
        return keys[:, 0].astype(jax_dtype(layer.dtype))


def _page_ranges(batch: Batch, layer: Attention, page_size: int) -> tuple[Array, Array]:
    """Returns, for each sequence, the first of its pages that its chunk attends to, and how many they are."""
    first = first_visible(batch.lengths - jnp.diff(batch.starts), layer) // page_size
    return first, ceil_div(batch.lengths, page_size) - first


def _product(subscripts: str, x: Array, weight: Array) -> Array:
    return jnp.einsum(subscripts, x, weight, precision=precision(x))


def latent_mixers(layer: LatentAttention, target: Target) -> Iterator[LatentMixer]:
    """Lists a mixer for each path. One is `PORTABLE` in both its forms, or its tuned half would go unchecked."""
    for absorbed in attention_mixers(layer.absorbed, target):
        expanded = replace(layer.expanded, tuned=absorbed.name != PORTABLE)
        yield LatentMixer(absorbed, next(x for x in attention_mixers(expanded, target) if x.serves(expanded)))
