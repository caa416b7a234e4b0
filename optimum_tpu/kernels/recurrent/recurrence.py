"""`Recurrence` as a `Mixer`: one update for a token that is decoded, and matrix products for a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from optimum_tpu.arithmetic import next_power_of_two
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.recurrent import Recurrence
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels.protocol import State, Target
from optimum_tpu.kernels.recurrent import chunks, slots, stepping
from optimum_tpu.kernels.recurrent.chunks import CHUNK_TOKENS
from optimum_tpu.kernels.recurrent.stepping import Tokens

_TILE_TOKENS = 256  # of one prompt, whose chunks an accelerator prepares side by side. A shorter prompt costs as much.


@dataclass(frozen=True)
class RecurrenceMixer:
    target: Target

    name = PORTABLE

    def serves(self, layer: Recurrence) -> bool:
        return True

    def state(self, layer: Recurrence) -> StateSpec:
        return slots.spec(_state_shape(layer), torch.float32)

    def apply(self, layer: Recurrence, inputs: Mapping[str, Array], state: State, batch: Batch) -> tuple[Array, State]:
        largest_tile = CHUNK_TOKENS if self.target.platform == "cpu" else _TILE_TOKENS
        tile_tokens = min(largest_tile, next_power_of_two(len(batch.positions)))
        result, pool = _recurrence(dict(inputs), *state, batch, layer, tile_tokens)
        return result, (pool,)


def _state_shape(layer: Recurrence) -> slots.Shape:
    return (layer.key_heads, layer.heads // layer.key_heads, layer.key_size, layer.value_size)


@partial(jax.jit, static_argnames=("layer", "tile_tokens"))
def _recurrence(inputs: Tokens, pool: Array, batch: Batch, layer: Recurrence, tile_tokens: int) -> tuple[Array, Array]:
    # Each input becomes `[T, key_heads, heads of each or 1, size]`, so that keys broadcast over their heads.
    grouped = {name: x.reshape(len(x), layer.key_heads, -1, x.shape[2]) for name, x in inputs.items()}
    # HIGH is three passes in bfloat16 on a TPU, and TF32 on a GPU: either is finer than a 16-bit model's inputs.
    precision = lax.Precision.HIGHEST if layer.dtype == torch.float32 else lax.Precision.HIGH
    rule = stepping.Rule(_state_shape(layer), one_token, partial(_one_tile, precision=precision), tile_tokens)
    result, pool = stepping.run(rule, grouped, pool, batch)
    return result.reshape(inputs["v"].shape), pool


def one_token(state: Array, token: Tokens) -> tuple[Array, Array]:
    """Returns the state after a token, and its result. One pass over the old state answers both q and k."""
    q, k, written = token["q"], token["k"], token["v"]
    decay = jnp.exp(token["log_decay"])

    def answer(x: Array) -> Array:
        return ((x * decay)[..., None] * state).sum(-2)

    if "beta" in token:
        written = token["beta"] * (written - answer(k))
    result = answer(q) + (q * k).sum(-1, keepdims=True) * written
    return decay[..., None] * state + k[..., None] * written[..., None, :], result


def _one_tile(state: Array, tile: Tokens, precision: lax.Precision) -> tuple[Array, Array]:
    def in_chunks(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(-1, min(len(x), CHUNK_TOKENS), *x.shape[1:]), 1, -2)

    x = jax.tree.map(in_chunks, tile)
    state, result = chunks.advance(state, x["q"], x["k"], x["v"], x["log_decay"], x.get("beta"), precision)
    return state, jnp.moveaxis(result, -2, 1).reshape(tile["v"].shape)
