"""Matrix products at the precision that their type promises, in the form that each platform runs fastest."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.kernels.protocol import Platform

_CONTRACT = (((1,), (1,)), ((), ()))
_FEW_ROWS = 32
_BLOCK = 2**21  # weights that a CPU widens at a time, so that they are still in its cache when they are multiplied


def precision(x: Array) -> lax.Precision | None:
    """Returns the precision to multiply `x` at. Left alone, a TPU multiplies float32 as bfloat16, and a GPU as TF32."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def linear(platform: Platform, x: Array, weight: Array, dtype: np.dtype) -> Array:
    """Multiplies x `[..., in]` by weight `[out, in]`, which may be int8."""
    rows = x.reshape(-1, x.shape[-1])
    if platform == "gpu" and len(rows) == 1 and weight.dtype == x.dtype:
        # On an H100 a multiply-and-sum reads the weight faster than any product does. On a CPU it is slower.
        out = (weight.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1).astype(dtype)
    elif platform != "cpu":
        out = lax.dot_general(rows, weight.astype(x.dtype), _CONTRACT, precision(x), dtype)
    elif weight.dtype != x.dtype:
        out = _widening(rows.astype(jnp.float32), weight).astype(dtype)
    elif x.dtype == jnp.float32:
        out = _float32(rows, weight).T
    else:  # XLA's 16-bit CPU kernel needs two rows or more, and a float32 result
        padded = jnp.pad(rows, ((0, max(0, 2 - len(rows))), (0, 0)))
        out = lax.dot_general(padded, weight, _CONTRACT, None, jnp.float32)[: len(rows)].astype(dtype)
    return out.reshape(*x.shape[:-1], -1)


def _float32(rows: Array, weight: Array) -> Array:
    """Gives `[out, rows]`. With few rows, XLA's CPU kernel takes a third less time if the weight is first."""
    out = lax.dot_general(weight, rows, _CONTRACT)
    # Without the barrier, XLA folds the transposition that follows into the product, by swapping its operands.
    return lax.optimization_barrier(out) if len(rows) <= _FEW_ROWS else out


@jax.jit
def _widening(rows: Array, weight: Array) -> Array:
    """Multiplies float32 rows by a narrower weight, which is widened a block at a time."""
    # Unless it had to wait for this zero, XLA would widen all the model's weights first: ten times slower.
    zero = jnp.where(jnp.isfinite(rows[0, 0]), rows[0, 0], 0) * 0
    blocks = ceil_div(weight.size, _BLOCK)
    size = ceil_div(len(weight), blocks)

    def product(block: Array) -> Array:
        return _float32(rows, block.astype(jnp.float32) + zero)

    def step(i: Array, out: Array) -> Array:
        """Computes block i. Both slices clamp their start, so the last block overlaps the one before."""
        block = lax.dynamic_slice_in_dim(weight, i * size, size)
        return lax.dynamic_update_slice_in_dim(out, product(block), i * size, 0)

    if blocks == 1:
        return product(weight).T
    return lax.fori_loop(0, blocks, step, jnp.zeros((len(weight), len(rows)))).T
