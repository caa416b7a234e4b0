"""Carries each sequence's state through its tokens of a step, whatever the rule by which a token changes it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph.batch import Batch
from optimum_tpu.kernels.recurrent import slots

_DECODES = 8  # sequences that decode together
Tokens = dict[str, Array]  # a layer's inputs, each with the tokens first


class Rule(NamedTuple):
    """Both functions take one sequence's state and inputs, and return its new state and a result shaped like `v`.

    A token whose inputs are all zeros must leave the state as it is.
    """

    state_shape: slots.Shape
    one_token: Callable[[Array, Tokens], tuple[Array, Array]]
    one_tile: Callable[[Array, Tokens], tuple[Array, Array]]
    tile_tokens: int


def run(rule: Rule, inputs: Tokens, pool: Array, batch: Batch) -> tuple[Array, Array]:
    """Returns each token's result, and the pool after the step. The loops are as long as the real tokens need."""
    tokens = len(batch.positions)
    if tokens == 1:
        return _decode(rule, inputs, pool, batch.read_slots, batch.write_slots)
    group = min(_DECODES, len(batch.lengths))
    spare = max(group, rule.tile_tokens)
    inputs = {name: jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for name, x in inputs.items()}

    def rows(first: Array, count: int) -> Tokens:
        return {name: lax.dynamic_slice_in_dim(x, first, count) for name, x in inputs.items()}

    def decode(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, pool = carry
        members = i * group + jnp.arange(group)
        write_slots = jnp.where(members < batch.decodes, batch.write_slots[members], len(pool))
        result, pool = _decode(rule, rows(i * group, group), pool, batch.read_slots[members], write_slots)
        return lax.dynamic_update_slice_in_dim(out, result, i * group, 0), pool

    def prefill(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Computes one tile of a prompt. What it writes past its sequence's end, the next tile writes over."""
        token, out, pool = carry
        owner = batch.owners[token]
        count = jnp.minimum(rule.tile_tokens, batch.starts[owner + 1] - token)
        write_slot = batch.write_slots[owner, None]
        read_slot = jnp.where(token == batch.starts[owner], batch.read_slots[owner], write_slot)
        tile = {name: _zeros_from(x, count) for name, x in rows(token, rule.tile_tokens).items()}
        state, result = rule.one_tile(slots.read(pool, read_slot, rule.state_shape)[0], tile)
        out = lax.dynamic_update_slice_in_dim(out, result, token, 0)
        return token + count, out, slots.write(pool, write_slot, state[None])

    decodes = batch.decodes[0]
    out, pool = lax.fori_loop(0, ceil_div(decodes, group), decode, (jnp.zeros_like(inputs["v"]), pool))
    _, out, pool = lax.while_loop(lambda carry: carry[0] < batch.starts[-1], prefill, (decodes, out, pool))
    return out[:tokens], pool


def _decode(rule: Rule, inputs: Tokens, pool: Array, read_slots: Array, write_slots: Array) -> tuple[Array, Array]:
    states, result = jax.vmap(rule.one_token)(slots.read(pool, read_slots, rule.state_shape), inputs)
    return result, slots.write(pool, write_slots, states)


def _zeros_from(x: Array, count: Array) -> Array:
    is_kept = jnp.arange(len(x)) < count
    return jnp.where(is_kept.reshape(-1, *[1] * (x.ndim - 1)), x, 0)
