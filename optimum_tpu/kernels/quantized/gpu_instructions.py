"""Unpacks values in PTX and multiplies in fp8, as Pallas does not offer to. Neither can be interpreted on a CPU."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src.pallas.triton import lowering
from jax.experimental.pallas import triton as plgpu
from jax.extend.core import Primitive

from optimum_tpu.graph.formats import Element
from optimum_tpu.graph.quantized import INT4_OFFSET, PLANES

_SIGN = 0x8000
_AND_OR = 0xEA  # the truth table with which `lop3` computes `a & b | c`


def planes(values: Array, element: Element, dtype: np.dtype) -> list[Array]:
    """Returns the numbers in each plane of `values`, in a 16-bit float. Values of 8 bits have one plane.

    Triton would convert one number at a time, which takes longer than reading it. This moves the bits of two into the
    halves of a register, where they are floats that one multiply-and-add makes right.
    """
    if element is Element.INT8:
        return [values.astype(dtype)]
    if element is Element.FP8:
        return [_run(_fp8(dtype), lax.bitcast_convert_type(values, jnp.int8), dtype)]
    code = _int4 if element is Element.INT4 else _fp4
    return [_run(code(dtype, 4 * plane), values, dtype) for plane in range(PLANES)]


def _int4(dtype: np.dtype, first_bit: int) -> str:
    """Returns PTX for a plane of int4. The codes become the last bits of a power of two whose steps are 1."""
    power = 2.0 ** jnp.finfo(dtype).nmant
    return f"""
        shr.b32 a, $1, {first_bit};
        lop3.b32 a, a, {_twice(0xF)}, {_twice(_bits(power, dtype))}, {_AND_OR};
        {_multiply_add("$0", "a", 1, -power - INT4_OFFSET, dtype)}
    """


def _fp4(dtype: np.dtype, first_bit: int) -> str:
    """Returns PTX for a plane of fp4. The codes' bits move to their places in a float, whose bias is then mended."""
    info = jnp.finfo(dtype)
    shift = info.nmant - 1 - first_bit
    return f"""
        {"shl" if shift > 0 else "shr"}.b32 a, $1, {abs(shift)};
        and.b32 a, a, {_twice(0x7 << info.nmant - 1)};
        shl.b32 b, $1, {12 - first_bit};
        lop3.b32 a, b, {_twice(_SIGN)}, a, {_AND_OR};
        {_multiply_add("$0", "a", 2.0**-info.minexp, 0, dtype)}
    """


def _fp8(dtype: np.dtype) -> str:
    """Returns PTX for four values of fp8. Each `prmt` widens two of them, repeating their signs."""
    info = jnp.finfo(dtype)
    narrow = jnp.finfo(jnp.float8_e4m3fn)
    shift = info.nmant - narrow.nmant
    return "".join(
        f"""
        prmt.b32 a, $2, 0, {selector};
        shl.b32 a, a, {shift};
        and.b32 a, a, {_twice(_SIGN | 0x7F << shift)};
        {_multiply_add(result, "a", 2.0 ** (narrow.minexp - info.minexp), 0, dtype)}
        """
        for result, selector in (("$0", "0x9180"), ("$1", "0xb3a2"))
    )


def _multiply_add(result: str, register: str, factor: float, term: float, dtype: np.dtype) -> str:
    return f"""
        mov.b32 factor, {_twice(_bits(factor, dtype))};
        mov.b32 term, {_twice(_bits(term, dtype))};
        fma.rn.{"f16x2" if dtype == jnp.float16 else "bf16x2"} {result}, {register}, factor, term;
    """


def _bits(number: float, dtype: np.dtype) -> int:
    return int(np.array(number, dtype).view(np.uint16))


def _twice(half: int) -> str:
    return hex(half << 16 | half)


def _run(code: str, values: Array, dtype: np.dtype) -> Array:
    """Runs PTX on each 32 bits of `values`, which are its last operand. Those before it are the results."""
    count = 4 // values.dtype.itemsize
    (numbers,) = plgpu.elementwise_inline_asm(
        f"{{ .reg .b32 a, b, factor, term; {code} }}",
        args=[values],
        constraints="=r," * (count // 2) + "r",
        pack=count,
        result_shape_dtypes=[jax.ShapeDtypeStruct(values.shape, dtype)],
    )
    return numbers


_fp8_product = Primitive("fp8_product")
_fp8_product.def_abstract_eval(lambda a, b: a.update(shape=(a.shape[0], b.shape[0]), dtype=np.dtype(np.float32)))


def fp8_product(a: Array, b: Array) -> Array:
    """Multiplies `[m, k]` by `[n, k]` into float32.

    Pallas forbids the shorter sums that an H100's fp8 instructions keep, and so gets others at half their speed.
    """
    return _fp8_product.bind(a, b)


@lowering.register_lowering(_fp8_product)
def _lower_fp8_product(context: Any, a: Any, b: Any) -> Any:
    triton = lowering.tt_dialect
    (result,) = context.avals_out
    zeros = lowering._zeros(lowering.ir.RankedTensorType.get(result.shape, lowering.ir.F32Type.get()))
    return triton.dot(a, triton.trans(b, (1, 0)), zeros, max_num_imprecise_acc=2**30)
