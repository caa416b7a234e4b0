"""`SelectiveScan` as a `Mixer`. Its decays have no form as matrix products, so a prompt runs token by token."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.recurrent import SelectiveScan
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels.protocol import State
from optimum_tpu.kernels.recurrent import slots, stepping
from optimum_tpu.kernels.recurrent.stepping import Tokens

_TILE_TOKENS = 32


class SelectiveScanMixer:
    name = PORTABLE

    def serves(self, layer: SelectiveScan) -> bool:
        return True

    def state(self, layer: SelectiveScan) -> StateSpec:
        return slots.spec((layer.key_size, layer.channels), torch.float32)

    def apply(
        self, layer: SelectiveScan, inputs: Mapping[str, Array], state: State, batch: Batch
    ) -> tuple[Array, State]:
        tokens = dict(inputs)
        rate = tokens.pop("rate")
        result, pool = _selective_scan(tokens, rate, *state, batch)
        return result, (pool,)


@jax.jit
def _selective_scan(tokens: Tokens, rate: Array, pool: Array, batch: Batch) -> tuple[Array, Array]:
    def one_token(state: Array, token: Tokens) -> tuple[Array, Array]:
        state = jnp.exp(token["step"] * rate) * state + jnp.outer(token["k"], token["step"] * token["v"])
        return state, (token["q"][:, None] * state).sum(0)

    tile_tokens = min(_TILE_TOKENS, len(batch.positions))
    rule = stepping.Rule(rate.shape, one_token, partial(lax.scan, one_token), tile_tokens)
    return stepping.run(rule, tokens, pool, batch)
