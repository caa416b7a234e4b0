"""The trials of products with experts, and with quantized matrices."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd, prod

import numpy as np
import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.graph import build as b
from optimum_tpu.graph.formats import EXPONENT_BIAS, PartName
from optimum_tpu.graph.ir import Node, closed
from optimum_tpu.graph.layers import GroupedProduct
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.state import StateOf
from optimum_tpu.graph.quantized import QuantizedProduct
from optimum_tpu.graph.settings import Experts
from optimum_tpu.graph.tensors import TensorType
from optimum_tpu.loading.kernel_trials.trial import Comparison, Document, Trial, relative_error, step_sizes

Pick = Callable[[Node], Node]  # takes some tokens from one of the document's arrays
Multiply = Callable[[bool, Pick], Node]  # computes a layer for those tokens, tuned or not


def experts(layer: GroupedProduct, limits: Limits, state_of: StateOf) -> Comparison:
    document = Document()
    x = document.normal((limits.token_buckets[-1], layer.experts_per_token, layer.inputs), layer.dtype)
    weight = document.normal((layer.experts, layer.inputs, layer.outputs), layer.dtype, layer.inputs**-0.5)

    def product(tuned: bool, rows: Node, ids: Node) -> Node:
        settings = Experts(layer.experts, layer.outputs, tuned=tuned)
        return Node(Op.GROUPED_LINEAR, (rows, weight, ids), rows.type.resized(1, layer.outputs), settings)

    return _comparison(_routed(product, x, layer.experts, document), document, limits, layer.dtype)


def quantized(layer: QuantizedProduct, limits: Limits, state_of: StateOf) -> Comparison:
    document = Document()
    length = limits.token_buckets[-1]
    tokens = (length, layer.experts_per_token) if layer.experts else (length,)
    # A token's numbers differ only in their signs. So they lose nothing where they are rounded to 8 bits.
    signs = b.pointwise(Op.SIGN, document.normal((*tokens, layer.inputs), layer.dtype))
    x = b.pointwise(Op.MUL, signs, document.given(document.random.uniform(0.5, 2, (*tokens, 1)), layer.dtype))
    arrays = [_array(name, type, document) for name, type in layer.array_types.items()]

    def product(tuned: bool, rows: Node, *ids: Node) -> Node:
        type = rows.type.resized(1, layer.outputs)
        return Node(Op.QUANTIZED_LINEAR, (rows, *arrays, *ids), type, replace(layer, tuned=tuned))

    def dense(tuned: bool, pick: Pick) -> Node:
        return product(tuned, pick(x))

    multiply = _routed(product, x, layer.experts, document) if layer.experts else dense
    return _comparison(multiply, document, limits, layer.dtype)


def _array(name: PartName, type: TensorType, document: Document) -> Node:
    """Returns one of a quantized matrix's arrays. The scales keep its sums within the range of float16."""
    random = document.random

    def draw(shape: tuple[int, int]) -> np.ndarray:
        if name == "zeros":
            return random.integers(-8, 8, shape)
        if name == "values" and type.dtype.is_floating_point:
            return random.normal(0, 50, shape)
        if name == "values":
            return random.integers(torch.iinfo(type.dtype).min, torch.iinfo(type.dtype).max, shape)
        if type.dtype.is_floating_point:
            return random.uniform(2**-8, 2**-5, shape)
        return random.integers(-8, -5, shape) + EXPONENT_BIAS

    size = prod(type.shape)
    width = gcd(size, 4096)
    return b.reshape(document.drawn((size // width, width), type.dtype, draw), type.shape)


def _routed(product: Callable[..., Node], x: Node, experts: int, document: Document) -> Multiply:
    """Sends x `[tokens, k, inputs]` to experts, through `product(tuned, rows, ids)`."""
    _, experts_per_token, inputs = x.shape
    gates = document.given(document.random.random(x.shape[:2]), torch.float32)
    # Some experts are busy and some idle. The last id stands for another device's expert.
    popularity = document.random.dirichlet(np.full(experts, 0.5))
    ids = document.given(document.random.choice(experts + 1, x.shape[:2], p=[*(0.9 * popularity), 0.1]))
    settings = Experts(experts, inputs)

    def multiply(tuned: bool, pick: Pick) -> Node:
        own_ids = pick(ids)
        tokens = own_ids.shape[0]
        rows_type = TensorType((tokens * experts_per_token, inputs), x.dtype)
        products = product(tuned, Node(Op.DISPATCH, (pick(x), own_ids), rows_type, settings), own_ids)
        return Node(Op.COMBINE, (products, pick(gates), own_ids), products.type.resized(0, tokens), settings)

    return multiply


def _comparison(multiply: Multiply, document: Document, limits: Limits, dtype: torch.dtype) -> Comparison:
    reference = multiply(False, lambda node: node)
    expected = b.placeholder("expected", reference.shape, reference.dtype)
    length = reference.shape[0]

    def trial(tokens: int) -> Trial:
        chosen = b.placeholder("", (tokens,), torch.int32)
        result = multiply(True, lambda node: b.take(node, 0, chosen))
        steps = [{chosen: torch.from_numpy(document.random.integers(length, size=tokens)).int()} for _ in range(3)]
        return Trial(relative_error(result, b.take(expected, 0, chosen), expected), steps)

    trials = [trial(tokens) for tokens in step_sizes(limits)]
    return Comparison(document.values, closed(reference), expected, trials, dtype)
