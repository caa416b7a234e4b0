"""Random quantized matrices in every kind of format, with the numbers that they stand for."""

import jax.numpy as jnp
import numpy as np
import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.formats import FP4_VALUES, Element, Format
from optimum_tpu.graph.interpreter import evaluate
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.packing import pack
from optimum_tpu.graph.settings import Experts
from optimum_tpu.graph.tensors import TensorType
from optimum_tpu.kernels.dtypes import jax_dtype
from optimum_tpu.kernels.quantized.product import quantized_linear

FORMATS = {
    "int8": Format.by_row(Element.INT8, rounds_activations=True),
    "fp8": Format.by_row(Element.FP8, rounds_activations=True),
    "fp8 blocks": Format(Element.FP8, 128, rounds_activations=True),
    "int8 groups": Format(Element.INT8, 32, torch.float16, has_zeros=True),
    "int4": Format(Element.INT4, 128, torch.bfloat16),
    "int4 zeros": Format(Element.INT4, 64, torch.float16, has_zeros=True),
    "mxfp4": Format(Element.FP4, 32, torch.uint8),
    "nvfp4": Format(Element.FP4, 16, torch.float8_e4m3fn, has_row_scales=True),
}


def random_matrix(format, shape, seed=0):
    """Returns the parts of a matrix `[..., outputs, inputs]`, and the matrix, whose products are about 1."""
    generator = torch.Generator().manual_seed(seed)
    types = format.part_types(shape)

    def integers(low, high, name):
        return torch.randint(low, high, types[name].shape, generator=generator).to(types[name].dtype)

    def around(size, name):
        exponents = torch.rand(types[name].shape, generator=generator) * 2 - 1 + torch.tensor(size).log2()
        return (exponents.round() + 127 if types[name].dtype == torch.uint8 else exponents.exp2()).to(types[name].dtype)

    half = 2 ** (format.element.bits - 1)
    if format.element is Element.FP8:  # any byte but NaN's two
        codes = torch.randint(127, shape, generator=generator) + 128 * torch.randint(2, shape, generator=generator)
        parts = {"values": codes.to(torch.uint8).view(torch.float8_e4m3fn)}
    else:
        parts = {
            "values": integers(0, 16, "values") if format.element is Element.FP4 else integers(-half, half, "values")
        }
    matrix = (
        torch.tensor(FP4_VALUES)[parts["values"].long()] if format.element is Element.FP4 else parts["values"].float()
    )
    scale = shape[-1] ** -0.5 / float(matrix.std())
    if format.group:
        group_of = torch.arange(shape[-1]) // format.group
        parts["scales"] = around(3.0 if format.has_row_scales else scale, "scales")
        if format.has_zeros:
            parts["zeros"] = integers(-half, half, "zeros")
            matrix = matrix - parts["zeros"][..., group_of]
        scales = parts["scales"].float()
        matrix = matrix * ((scales - 127).exp2() if format.scale_dtype == torch.uint8 else scales)[..., group_of]
    if format.has_row_scales:
        parts["row_scales"] = around(scale / 3 if format.group else scale, "row_scales")
        matrix = matrix * parts["row_scales"]
    return parts, matrix


def packed(format, parts, dtype, aligned=False, experts_per_token=2):
    """Returns the layer that packing makes of a matrix's parts, and its arrays by their names."""
    leaves = tuple(b.placeholder(name, x.shape, x.dtype) for name, x in parts.items())
    *stack, outputs, inputs = parts["values"].shape
    x = b.placeholder("x", (1, inputs), dtype)
    if stack:
        weight = b.dequantize(format, [b.swap(leaf, 1, 2) for leaf in leaves], dtype)
        ids = b.placeholder("ids", (1, experts_per_token), torch.int32)
        product = Node(Op.GROUPED_LINEAR, (x, weight, ids), TensorType((1, outputs), dtype), Experts(*stack, outputs))
    else:
        product = b.linear(x, b.dequantize(format, leaves, dtype))
    (node,) = pack(Graph(leaves, (product,)), aligned).find(Op.QUANTIZED_LINEAR)
    arrays = Graph(leaves, tuple(map(node.input, parts))).run(evaluate, parts.values())
    return node.settings, dict(zip(parts, arrays))


def product_error(format, shape, tokens, dtype, target):
    """Returns a product's largest error, over its largest result.

    Of experts the first has no token, the second has many, and some tokens go to another device's.
    """
    parts, matrix = random_matrix(format, shape)
    layer, arrays = packed(format, parts, dtype, aligned=target.platform == "tpu")
    *stack, outputs, inputs = shape
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.normal(size=(tokens * layer.experts_per_token, inputs))).to(dtype)
    arrays["x"] = torch.nn.functional.pad(x, (0, layer.inputs - inputs))
    if stack:
        ids = random.choice([1, 1, *range(1, layer.experts + 1)], len(x))
        ids[0] = 1
        arrays["ids"] = torch.from_numpy(ids).int().view(tokens, -1)
        shares = x.float().split(np.bincount(ids).tolist())
        expected = torch.cat([rows @ own.T for rows, own in zip(shares, matrix)])
    else:
        expected = x.float() @ matrix.T
    given = {name: jnp.asarray(array.float().numpy(), jax_dtype(array.dtype)) for name, array in arrays.items()}
    result = np.asarray(quantized_linear(layer, given, target), np.float32)[: len(expected), :outputs]
    return np.abs(result - expected.numpy()).max() / float(expected.abs().max())
