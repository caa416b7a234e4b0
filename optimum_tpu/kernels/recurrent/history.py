"""`History` as a `Mixer`: a slot holds a sequence's tail, the last rows that it ran."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.layers import PORTABLE
from optimum_tpu.graph.recurrent import History
from optimum_tpu.graph.state import StateSpec
from optimum_tpu.kernels.dtypes import state_dtype
from optimum_tpu.kernels.protocol import State, Target
from optimum_tpu.kernels.recurrent import slots


@dataclass(frozen=True)
class HistoryMixer:
    target: Target

    name = PORTABLE

    def serves(self, layer: History) -> bool:
        return True

    def state(self, layer: History) -> StateSpec:
        return slots.spec((layer.reach, layer.channels), state_dtype(layer.dtype, self.target))

    def apply(self, layer: History, inputs: Mapping[str, Array], state: State, batch: Batch) -> tuple[Array, State]:
        rows, pool = _history(inputs["x"], *state, batch, layer)
        return rows, (pool,)


@partial(jax.jit, static_argnames="layer")
def _history(x: Array, pool: Array, batch: Batch, layer: History) -> tuple[Array, Array]:
    tails = slots.read(pool, batch.read_slots, (layer.reach, layer.channels)).astype(x.dtype)
    known = jnp.concatenate([tails.reshape(-1, layer.channels), x])
    first_of_step = len(known) - len(x)

    def before(tokens: Array, distances: Array) -> Array:
        """Returns `[tokens, distances, channels]`: the row at each distance before each of these tokens."""
        owners = batch.owners[tokens, None]
        places = tokens[:, None] - distances
        in_chunk = places - batch.starts[owners]  # negative for a row that an earlier step ran
        in_tail = (owners + 1) * layer.reach + in_chunk
        return known.at[jnp.where(in_chunk < 0, in_tail, first_of_step + places)].get(mode="clip")

    rows = before(jnp.arange(len(x)), jnp.arange(layer.reach, -1, -layer.dilation))
    new_tails = before(batch.starts[1:] - 1, jnp.arange(layer.reach)[::-1])
    return rows, slots.write(pool, batch.write_slots, new_tails)
