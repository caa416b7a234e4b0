"""Matrix products at the precision that their type promises, in the form that each platform runs fastest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.kernels.protocol import Platform

CONTRACT = (((1,), (1,)), ((), ()))  # `[rows, in]` with `[out, in]`
_FEW_ROWS = 32
_PART = 512  # inputs
_BLOCK = 2**21  # weights that a CPU widens at a time, so that they are still in its cache when they are multiplied


def precision(x: Array) -> lax.Precision | None:
    """Returns the precision to multiply `x` at. Left alone, a TPU multiplies float32 as bfloat16, and a GPU as TF32."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else None


def unscaled_dtype(x: Array) -> np.dtype:
    """Returns the type for sums that a scale has yet to be applied to. They would overflow float16."""
    return jnp.dtype(jnp.float32) if x.dtype == jnp.float16 else x.dtype


def linear(platform: Platform, x: Array, weight: Array, dtype: np.dtype) -> Array:
    """Multiplies x `[..., in]` by weight `[out, in]`, which may have 8 bits."""
    rows = x.reshape(-1, x.shape[-1])
    if platform == "gpu" and len(rows) == 1 and weight.dtype == x.dtype:
        # On an H100 a multiply-and-sum reads the weight faster than any product does. On a CPU it is slower.
        out = (weight.astype(jnp.float32) * rows.astype(jnp.float32)).sum(1).astype(dtype)
    elif platform == "gpu" and _is_thin(rows, weight):
        out = _in_parts(rows, weight).astype(dtype)
    elif platform != "cpu":
        out = lax.dot_general(rows, weight.astype(x.dtype), CONTRACT, precision(x), dtype)
    elif weight.dtype != x.dtype:
        out = _narrow(rows, weight).astype(dtype)
    elif x.dtype == jnp.float32:
        out = _float32(rows, weight).T
    else:  # XLA's 16-bit CPU kernel needs two rows or more, and a float32 result
        padded = jnp.pad(rows, ((0, max(0, 2 - len(rows))), (0, 0)))
        out = lax.dot_general(padded, weight, CONTRACT, None, jnp.float32)[: len(rows)].astype(dtype)
    return out.reshape(*x.shape[:-1], -1)


def _is_thin(rows: Array, weight: Array) -> bool:
    """Tells whether a product is a few long sums, as an adapter's first is. cuBLAS leaves most of a GPU idle on it."""
    outputs, inputs = weight.shape
    has_few_results = len(rows) <= 256 and outputs <= 512
    return has_few_results and inputs >= 4 * _PART and inputs % _PART == 0 and weight.dtype == rows.dtype


def _in_parts(rows: Array, weight: Array) -> Array:
    """Computes the parts of each sum side by side, and adds them up in float32."""
    rows, weight = (x.reshape(len(x), -1, _PART) for x in (rows, weight))
    parts = jnp.einsum("rpi,opi->pro", rows, weight, precision=precision(rows), preferred_element_type=jnp.float32)
    return parts.sum(0)


def _float32(rows: Array, weight: Array) -> Array:
    """Gives `[out, rows]`. With few rows, XLA's CPU kernel takes a third less time if the weight is first."""
    out = lax.dot_general(weight, rows, CONTRACT)
    # Without the barrier, XLA folds the transposition that follows into the product, by swapping its operands.
    return lax.optimization_barrier(out) if len(rows) <= _FEW_ROWS else out


@jax.jit
def _narrow(rows: Array, weight: Array) -> Array:
    return widening(rows, partial(lax.dynamic_slice_in_dim, weight), weight.shape)


def zero_after(rows: Array) -> Array:
    """Returns a zero that is known only once the rows are, to be added to a weight as it is widened.

    XLA would otherwise widen all the model's weights first, and hold them all.
    """
    return jnp.where(jnp.isfinite(rows[0, 0]), rows[0, 0], 0) * 0


def widening(rows: Array, outputs_of: Callable[[Any, int], Array], shape: tuple[int, ...]) -> Array:
    """Multiplies on a CPU, in float32, by a weight `[out, in]` that is widened a block at a time.

    `outputs_of(start, count)` gives a block, and clamps its start as a dynamic slice does.
    """
    rows = rows.astype(jnp.float32)
    zero = zero_after(rows)
    outputs, inputs = shape
    blocks = ceil_div(outputs * inputs, _BLOCK)
    size = ceil_div(outputs, blocks)

    def product(start: Any) -> Array:
        return _float32(rows, outputs_of(start, size).astype(jnp.float32) + zero)

    def step(i: Array, out: Array) -> Array:
        """Computes block i. The last overlaps the one before."""
        return lax.dynamic_update_slice_in_dim(out, product(i * size), i * size, 0)

    if blocks == 1:
        return product(0).T
    return lax.fori_loop(0, blocks, step, jnp.zeros((outputs, len(rows)))).T
