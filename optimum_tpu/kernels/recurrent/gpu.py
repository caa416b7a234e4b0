"""`Recurrence` as Pallas kernels for a GPU, which read each state once and write it back in place.

This file's kernel goes token by token, in float32, and serves any step. In bfloat16 a large step leaves it the decodes,
and its prompts go to `gpu_chunks`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.recurrent import Recurrence
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels.protocol import State
from optimum_tpu.kernels.recurrent import gpu_chunks, slots
from optimum_tpu.kernels.recurrent.recurrence import one_token
from optimum_tpu.kernels.recurrent.stepping import Tokens

_COLUMNS = 32  # of a head's state in one block. Columns never meet, so blocks need not either.
_SMALLEST_PRODUCT = 16


@dataclass(frozen=True)
class GpuRecurrence:
    interpret: bool = False

    name = "GPU kernel"

    def serves(self, layer: Recurrence) -> bool:
        is_power_of_two = layer.key_size == pl.next_power_of_2(layer.key_size)  # as Triton's blocks must be
        fills_products = all(size % _SMALLEST_PRODUCT == 0 for size in (layer.key_size, layer.value_size))
        return is_power_of_two and fills_products

    def state(self, layer: Recurrence) -> StateSpec:
        return slots.spec((layer.heads, layer.key_size, layer.value_size), torch.float32)

    def apply(self, layer: Recurrence, inputs: Mapping[str, Array], state: State, batch: Batch) -> tuple[Array, State]:
        result, pool = _recurrence(dict(inputs), *state, batch, layer, self.interpret)
        return result, (pool,)


@partial(jax.jit, static_argnames=("layer", "interpret"))
def _recurrence(inputs: Tokens, pool: Array, batch: Batch, layer: Recurrence, interpret: bool) -> tuple[Array, Array]:
    states = pool.reshape(len(pool), layer.heads, layer.key_size, layer.value_size)
    columns = gcd(layer.value_size, _COLUMNS)
    is_large = len(batch.positions) > len(batch.lengths)
    if is_large and layer.dtype == torch.bfloat16 and layer.decay_size == 1:
        inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in ("q", "k", "v")}
        result, states = _token_by_token(inputs, states, batch, batch.decodes, columns, interpret)
        result, states = gpu_chunks.add_prompts(inputs, result, states, batch, columns, interpret)
    else:
        result, states = _token_by_token(inputs, states, batch, batch.count, columns, interpret)
    return result.astype(jnp.float32), states.reshape(pool.shape)


def _token_by_token(
    inputs: Tokens, states: Array, batch: Batch, sequences: Array, columns: int, interpret: bool
) -> tuple[Array, Array]:
    """Computes the step's first `sequences`, and leaves the others' results unwritten."""
    v = inputs["v"]
    _, heads, value_size = v.shape
    return pl.pallas_call(
        partial(_kernel, columns=columns),
        out_shape=(jax.ShapeDtypeStruct(v.shape, v.dtype), jax.ShapeDtypeStruct(states.shape, states.dtype)),
        grid=(value_size // columns, heads, len(batch.lengths)),
        input_output_aliases={0: 1},
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="recurrence_by_token",
    )(states, inputs, sequences, batch.starts, batch.read_slots, batch.write_slots)


def _kernel(*refs: Any, columns: int) -> None:
    """Carries some columns of one head's state through one sequence's tokens."""
    states, inputs, sequences, starts, read_slots, write_slots, result, new_states = refs
    own_columns = pl.ds(pl.program_id(0) * columns, columns)
    head = pl.program_id(1)
    sequence = pl.program_id(2)
    key_head = lax.div(head, inputs["v"].shape[1] // inputs["k"].shape[1])
    places = {"q": (key_head,), "k": (key_head,), "v": (head, own_columns), "log_decay": (head,), "beta": (head,)}

    def next_token(token: Array, state: Array) -> Array:
        own = {name: ref[token, *places[name]].astype(jnp.float32) for name, ref in inputs.items()}
        state, y = one_token(state, own)
        result[token, head, own_columns] = y.astype(result.dtype)
        return state

    @pl.when(sequence < sequences[0])
    def _() -> None:
        state = states[read_slots[sequence], head, :, own_columns]
        state = lax.fori_loop(starts[sequence], starts[sequence + 1], next_token, state)
        slot = write_slots[sequence]

        @pl.when(slot < len(new_states))  # a sequence that ends in the middle of a launch has none
        def _() -> None:
            new_states[slot, head, :, own_columns] = state
