"""Makes up matrices on the devices, plain or quantized, for a model with random weights."""

from math import log2, prod

import torch
from torch import Tensor

from optimum_tpu.executor import sampling
from optimum_tpu.graph import build as b
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.formats import EXPONENT_BIAS, Element, Format
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op

# The interval that an element's values are drawn from, and the deviation of the numbers that they stand for.
_DRAWS = {
    Element.INT8: (-127, 128, 73.6),
    Element.FP8: (-448, 448, 258.7),
    Element.INT4: (-7, 8, 4.32),
    Element.FP4: (0, 16, 2.93),
}


def noise(leaf: Node, seed: Node, deviation: float, format: Format | None) -> Node:
    """Returns a matrix of this deviation, or the part of one in `format` that `leaf` is.

    The noise is uniform, which is cheaper than normal noise and serves as well.
    """
    if format is None:
        bound = deviation * 3**0.5
        return _uniform(leaf, seed, -bound, bound)
    low, high, values_deviation = _DRAWS[format.element]
    scale = deviation / values_deviation
    match leaf.settings.part:
        case "values":
            return _uniform(leaf, seed, low, high)
        case "order":
            return b.expand(b.arange(leaf.shape[-1]), leaf.shape)
        case "zeros":
            return b.full(leaf.type, 0)
        case "scales" if format.has_row_scales:
            scale = 1.0
    return b.full(leaf.type, scale if leaf.dtype.is_floating_point else round(log2(scale)) + EXPONENT_BIAS)


def _uniform(matrix: Node, seed: Node, low: float, high: float) -> Node:
    def draw(seed: Tensor) -> Tensor:
        rows = torch.arange(prod(matrix.shape[:-1]), dtype=torch.int32)
        columns = torch.arange(matrix.shape[-1], dtype=torch.int32)
        bits = sampling.hash32(sampling.hash32(rows ^ seed)[:, None] + sampling.hash32(columns + seed))
        return (low + sampling.uniform(bits) * (high - low)).view(matrix.shape)

    (values,) = trace(draw, [seed]).outputs
    if not matrix.dtype.is_floating_point:
        values = b.pointwise(Op.MINIMUM, b.pointwise(Op.FLOOR, values), high - 1.0)
    return b.cast(values, matrix.dtype)
