"""Rounds a matrix to the nearest values of a format. That is part of the graph, and so is done at load."""

import torch

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.graph import build as b
from optimum_tpu.graph.formats import Element, Format
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op

ROUNDINGS = {  # by the values of `quantize`
    "int8": Format.by_row(Element.INT8),
    "fp8": Format.by_row(Element.FP8, rounds_activations=True),
    "int4": Format(Element.INT4, group=64, scale_dtype=torch.bfloat16, has_zeros=True),
}
_TINY = 1e-12  # in place of the range of a row of zeros


def rounded(weight: Node, format: Format) -> Node:
    """Rounds a weight whose dimension 1 is its inputs to one of `ROUNDINGS`."""
    parts = _in_groups(weight, format.group, format.scale_dtype) if format.group else _by_row(weight, format.element)
    return b.dequantize(format, parts, weight.dtype)


def _by_row(weight: Node, element: Element) -> list[Node]:
    """Returns 8-bit values, and the scales that put each row's largest at the end of their range."""
    largest = b.cast(b.reduce(Op.AMAX, b.pointwise(Op.ABS, weight), 1), torch.float32)
    scales = b.pointwise(Op.DIV, b.pointwise(Op.MAXIMUM, largest, _TINY), element.largest)
    steps = b.pointwise(Op.DIV, weight, scales, dtype=torch.float32)
    if element is Element.INT8:
        steps = b.pointwise(Op.ROUND, steps)
    return [b.cast(steps, element.dtype), scales]


def _in_groups(weight: Node, group: int, scale_dtype: torch.dtype) -> list[Node]:
    """Returns values, scales and zeros that spread each group's range, with 0 in it, over the 16 steps of int4."""
    first, inputs, *rest = weight.shape
    groups = ceil_div(inputs, group)
    padded = b.pad(weight, 1, groups * group)
    grouped = b.cast(b.reshape(padded, (first, groups, group, *rest)), torch.float32)
    low = b.pointwise(Op.MINIMUM, b.reduce(Op.AMIN, grouped, 2), 0.0)
    high = b.pointwise(Op.MAXIMUM, b.reduce(Op.AMAX, grouped, 2), _TINY)
    scales = b.pointwise(Op.DIV, b.pointwise(Op.SUB, high, low), 15.0, dtype=scale_dtype)

    def steps(x: Node) -> Node:
        return b.pointwise(Op.ROUND, b.pointwise(Op.DIV, x, scales))

    zeros = b.pointwise(Op.SUB, -8.0, steps(low))
    values = b.pointwise(Op.MINIMUM, b.pointwise(Op.ADD, steps(grouped), zeros), 7.0, dtype=torch.int8)
    return [
        b.narrow(b.reshape(values, padded.shape), 1, 0, inputs),
        b.reshape(scales, (first, groups, *rest)),
        b.reshape(b.cast(zeros, torch.int8), (first, groups, *rest)),
    ]
