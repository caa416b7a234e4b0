"""The method of `chunks` as two Pallas kernels for a GPU, for bfloat16 inputs and one decay for each head.

The first prepares all of a step's chunks side by side, since that needs no state. The second carries each state through
its chunks. The state stays in float32, and is rounded only where it enters a product.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from optimum_tpu.graph.batch import Batch
from optimum_tpu.kernels.recurrent import chunks
from optimum_tpu.kernels.recurrent.chunks import CHUNK_TOKENS
from optimum_tpu.kernels.recurrent.stepping import Tokens
from optimum_tpu.kernels.tiles import tiles


def add_prompts(
    inputs: Tokens, result: Array, states: Array, batch: Batch, columns: int, interpret: bool
) -> tuple[Array, Array]:
    """Computes the sequences after the decodes, into `result` `[T, heads, value_size]` and `states`."""
    tokens, heads, value_size = result.shape
    prompt_starts = jnp.maximum(batch.starts, batch.decodes)
    work = tiles(prompt_starts, tokens, CHUNK_TOKENS)
    shapes = {
        "decay": jax.ShapeDtypeStruct((tokens, heads, 1), jnp.float32),
        "scores": jax.ShapeDtypeStruct((tokens, heads, CHUNK_TOKENS), jnp.float32),
    }
    if "beta" in inputs:
        shapes["inverse"] = jax.ShapeDtypeStruct((tokens, heads, CHUNK_TOKENS), jnp.float32)
    prepared = pl.pallas_call(
        _prepare,
        out_shape=shapes,
        grid=(heads, work.shape[1]),
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="recurrence_prepare",
    )(inputs, work)
    return pl.pallas_call(
        partial(_carry, columns=columns),
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (result, states)),
        grid=(value_size // columns, heads),
        input_output_aliases={0: 0, 1: 1},
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name="recurrence_by_chunk",
    )(result, states, inputs, prepared, batch.decodes, batch.count, batch.starts, batch.read_slots, batch.write_slots)


class _Chunk:
    """One head's rows of up to `CHUNK_TOKENS` tokens. Those past `count` read as zeros, and are not written."""

    def __init__(self, first: Array, count: Array, head: Array, heads: int) -> None:
        self._rows = pl.ds(first, CHUNK_TOKENS)
        self._is_real = jnp.arange(CHUNK_TOKENS)[:, None] < count
        self._head = head
        self._heads = heads

    def load(self, ref: Any, columns: Any = slice(None)) -> Array:
        head = lax.div(self._head, self._heads // ref.shape[1])  # q and k have fewer
        return plgpu.load(ref.at[self._rows, head, columns], mask=self._is_real, other=0)

    def store(self, ref: Any, value: Array, columns: Any = slice(None)) -> None:
        plgpu.store(ref.at[self._rows, self._head, columns], value.astype(ref.dtype), mask=self._is_real)


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x.astype(jnp.bfloat16), y.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _fine_product(x: Array, y: Array) -> Array:
    """Multiplies in TF32. Where a token repeats, the terms of these sums cancel, and bfloat16 would lose them."""
    return jnp.matmul(x, y, precision=lax.Precision.HIGH)


def _prepare(inputs: dict[str, Any], work: Any, prepared: dict[str, Any]) -> None:
    """Writes how each token of a chunk reads the earlier ones, and under the delta rule, how it undoes them."""
    head = pl.program_id(0)
    first, count = (work[row, pl.program_id(1)] for row in (1, 2))

    @pl.when(count > 0)
    def _() -> None:
        chunk = _Chunk(first, count, head, heads=inputs["v"].shape[1])
        later = jnp.arange(CHUNK_TOKENS)[:, None]
        earlier = jnp.arange(CHUNK_TOKENS)[None]
        log_decay = jnp.maximum(chunk.load(inputs["log_decay"]), chunks.LEAST_LOG_DECAY)
        decay = jnp.where(earlier <= later, log_decay.T, 0).sum(1, keepdims=True)  # from the chunk's start
        between = jnp.exp(jnp.where(earlier <= later, decay - decay.T, -jnp.inf))
        k = chunk.load(inputs["k"])
        chunk.store(prepared["decay"], decay)
        chunk.store(prepared["scores"], _product(chunk.load(inputs["q"]), k.T) * between)
        if "beta" in inputs:
            beta = chunk.load(inputs["beta"])
            inverse = chunks.inverse_of_one_plus(beta * _product(k, k.T) * between, _fine_product)
            chunk.store(prepared["inverse"], inverse * beta.T)


def _carry(*refs: Any, columns: int) -> None:
    """Carries some columns of one head's state through each prompt's chunks."""
    _, states, inputs, prepared, decodes, count, starts, read_slots, write_slots, result, new_states = refs
    own_columns = pl.ds(pl.program_id(0) * columns, columns)
    head = pl.program_id(1)

    def next_chunk(start: Array, stop: Array, index: Array, state: Array) -> Array:
        first = start + index * CHUNK_TOKENS
        chunk = _Chunk(first, stop - first, head, heads=result.shape[1])
        q = chunk.load(inputs["q"])
        k = chunk.load(inputs["k"])
        decay = chunk.load(prepared["decay"])
        whole_decay = prepared["decay"][jnp.minimum(first + CHUNK_TOKENS, stop) - 1, head, 0]
        written = chunk.load(inputs["v"], own_columns).astype(jnp.float32)
        if "inverse" in prepared:
            written = _fine_product(chunk.load(prepared["inverse"]), written - jnp.exp(decay) * _product(k, state))
        y = jnp.exp(decay) * _product(q, state) + _fine_product(chunk.load(prepared["scores"]), written)
        chunk.store(result, y, own_columns)
        return jnp.exp(whole_decay) * state + _product(k.T, written * jnp.exp(whole_decay - decay))

    @pl.loop(decodes[0], count[0])
    def each_prompt(sequence: Array) -> None:
        start = starts[sequence]
        stop = starts[sequence + 1]
        state = states[read_slots[sequence], head, :, own_columns]
        state = lax.fori_loop(0, pl.cdiv(stop - start, CHUNK_TOKENS), partial(next_chunk, start, stop), state)
        new_states[write_slots[sequence], head, :, own_columns] = state
