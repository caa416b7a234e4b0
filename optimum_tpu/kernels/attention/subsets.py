"""Makes a step of its own out of some of a step's sequences, so that another kernel can compute the rest."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optimum_tpu.graph.batch import Batch
from optimum_tpu.kernels.tiles import running_sum


class Subset(NamedTuple):
    batch: Batch  # for reading the cache: it does not say where tokens are written
    tokens: Array  # [T]: where each of its tokens is in the step
    places: Array  # [T]: where each of the step's tokens is in the subset, if it is there

    @classmethod
    def of(cls, batch: Batch, chosen: Array) -> "Subset":
        """Packs the sequences that are `chosen` `[S]`.

        A kernel needs a sequence. So if none is, one token is kept, at position 0, where it has a single key to read.
        """
        # The subset's sequences.
        sequence = jnp.arange(len(chosen))
        token = jnp.arange(len(batch.positions))
        count = jnp.maximum(chosen.sum(), 1)
        chosen_so_far = running_sum(chosen)
        members = jnp.where(sequence < chosen.sum(), (sequence[:, None] >= chosen_so_far).sum(1), 0)  # in the step
        first_tokens = batch.starts[members]
        sizes = jnp.where(sequence < chosen.sum(), batch.starts[members + 1] - first_tokens, sequence == 0)
        stops = running_sum(sizes)
        starts = jnp.pad(stops, (1, 0))

        # The subset's tokens.
        is_real = token < stops[-1]
        owners = jnp.where(is_real, (token[:, None] >= stops).sum(1), 0)
        tokens = jnp.where(is_real, token + (first_tokens - starts[:-1])[owners], 0)
        positions = jnp.where(chosen.any(), batch.positions, 0)
        packed = batch._replace(
            positions=jnp.where(is_real, positions[tokens], 0),
            owners=owners,
            starts=starts,
            lengths=jnp.where(sequence < count, positions[first_tokens] + sizes, 0),
            count=count[None],
            decodes=((stops == sequence + 1) & (sequence < count)).sum()[None],
            table=batch.table[members],
        )
        moves = starts[jnp.maximum(chosen_so_far - 1, 0)] - batch.starts[:-1]  # of each sequence, into the subset
        return cls(packed, tokens, jnp.clip(token + moves[batch.owners], 0, len(token) - 1))
