"""PyTorch's types in JAX."""

import jax.numpy as jnp
import numpy as np
import torch

from optimum_tpu.graph.tensors import dtype_name


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(dtype_name(dtype))
