"""Adds up the VMEM and SMEM that a traced program's Pallas kernels declare, and holds them against the chip's.

Only the compiler knows what a kernel's temporaries take, so its buffers may fill just a share of the VMEM.
"""

from dataclasses import dataclass
from math import prod

import jax
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import jaxprs_in_params

from tests.tpu_path.lowered import mesh_on

BUFFERS_SHARE = 0.6


@dataclass(frozen=True)
class Kernel:
    vmem: int
    vmem_limit: int  # that it asks the compiler for
    smem: int


def _padded_bytes(array, tile):
    """An array takes whole tiles in its last dimensions."""
    shape = (1,) * (len(tile) - array.ndim) + array.shape
    tiled = [-(-size // step) * step for size, step in zip(shape[-len(tile) :], tile)]
    return prod(shape[: -len(tile)]) * prod(tiled) * array.dtype.itemsize


def _vmem_bytes(array):
    """A tile is 128 lanes by 8 words of 32 bits, or by a smaller power of two if the array has fewer rows."""
    rows_in_word = 4 // array.dtype.itemsize
    rows = min(8 * rows_in_word, max(rows_in_word, 1 << (array.shape[-2] - 1).bit_length()))
    return _padded_bytes(array, (rows, 128))


def _kernel(call):
    vmem = smem = 0
    for array in (variable.aval for variable in call.params["jaxpr"].invars):
        space = str(array.memory_space)
        if space == "default":  # a block of an input or an output: one is copied while another is in use
            vmem += 2 * _vmem_bytes(array)
        elif space == "vmem":
            vmem += _vmem_bytes(array)
        elif space == "smem":
            smem += _padded_bytes(array, (128,))
        else:
            assert space in ("any", "semaphore_mem")
    return Kernel(vmem, call.params["compiler_params"].vmem_limit_bytes, smem)


def kernels_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield _kernel(equation)
        else:
            for inner in jaxprs_in_params(equation.params):
                yield from kernels_in(inner)


def chip_of(generation):
    with jax.sharding.use_abstract_mesh(mesh_on(generation, 1)):
        return pltpu.get_tpu_info()


def assert_kernels_fit(traced, generation):
    """Returns the number of kernels."""
    chip, kernels = chip_of(generation), list(kernels_in(traced.jaxpr))
    for kernel in kernels:
        assert 0 < kernel.vmem <= BUFFERS_SHARE * kernel.vmem_limit, "too much VMEM"
        assert kernel.vmem_limit <= chip.vmem_capacity_bytes, "too much VMEM"
        assert 0 < kernel.smem <= chip.smem_capacity_bytes, "too much SMEM"
    return len(kernels)


def assert_step_fits(step):
    kernels = step.attention_kernels() + step.kernels("quantized_product")
    assert assert_kernels_fit(step.traced, step.blueprint.runtime.tpu.generation) == kernels
