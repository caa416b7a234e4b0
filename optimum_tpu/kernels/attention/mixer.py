"""Attention as a `Mixer`: it writes a step's keys and values into their pages, and then reads the pages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Protocol

import jax.numpy as jnp
from jax import Array

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.state import ArraySpec, StateSpec
from optimum_tpu.kernels.attention import portable, selected, writes
from optimum_tpu.kernels.dtypes import jax_dtype, state_dtype, stored
from optimum_tpu.kernels.protocol import Extras, State, Target

_TUNED = {"cpu": (), "gpu": ("gpu",), "tpu": ("tpu", "tpu_flat")}  # each platform's paths, best first


class Path(Protocol):
    """One of this package's modules: `portable`, or a tuned one."""

    NAME: str

    def serves(self, layer: Attention) -> bool: ...

    def row_shape(self, layer: Attention) -> tuple[int, ...]:
        """Returns the shape of one token's keys and values in the cache."""

    def rows(self, k: Array, v: Array, layer: Attention) -> Array:
        """Puts each token's keys and values into that shape."""

    def keys_and_values(self, rows: Array, layer: Attention) -> tuple[Array, Array]:
        """Undoes `rows`, and widens 8 bits. Only a path that serves `values_in_keys` needs it."""

    def attend(self, q: Array, cache: Array, batch: Batch, extras: Extras, layer: Attention, target: Target) -> Array:
        """Turns q `[T, heads, D]` into `[T, heads, Dv]`.

        A page that lies wholly before what a chunk's first token sees has been freed, and may hold anything.
        """


@dataclass(frozen=True)
class PagedAttention:
    path: Path
    target: Target

    @property
    def name(self) -> str:
        return self.path.NAME

    def serves(self, layer: Attention) -> bool:
        return self.path.serves(layer)

    def state(self, layer: Attention) -> StateSpec:
        dtype = state_dtype(layer.stored_dtype, self.target)
        return StateSpec(layer.retention, (ArraySpec(self.path.row_shape(layer), dtype),), layout=self.name)

    def apply(self, layer: Attention, inputs: Mapping[str, Array], state: State, batch: Batch) -> tuple[Array, State]:
        (cache,) = state
        q = inputs["q"]
        if layer.writes:
            cache = self.write(layer, cache, inputs["k"], inputs["v"], batch)
        if not layer.reads:
            return jnp.zeros((len(q), layer.heads, layer.value_size), q.dtype), (cache,)
        extras = {name: x for name, x in inputs.items() if name not in ("q", "k", "v")}
        return self.path.attend(q, cache, batch, extras, layer, self.target), (cache,)

    def write(self, layer: Attention, cache: Array, k: Array, v: Array, batch: Batch) -> Array:
        dtype = jax_dtype(layer.cache_dtype) if layer.cache_dtype else cache.dtype
        return writes.write(cache, stored(self.path.rows(k, v, layer), dtype).view(cache.dtype), batch, self.target)


def attention_mixers(layer: Attention, target: Target) -> Iterator[PagedAttention]:
    for module in _TUNED[target.platform] if layer.tuned else ():
        # Imported only here, since a JAX may lack another platform's back end of Pallas.
        yield PagedAttention(import_module(f"{__package__}.{module}"), target)
    yield PagedAttention(selected if layer.selected else portable, target)
