"""The programs and inputs on which a tuned kernel is compared with the portable path.

The portable path computes a layer once, for every token of a made-up document. A trial then has the kernel compute some
of those tokens again, packed as a step of the engine's, and gives its error. Every device does the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf, nan, prod

import numpy as np
import torch
from torch import Tensor

from optimum_tpu.engine.limits import Limits
from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node, closed
from optimum_tpu.graph.layers import GroupedProduct, KernelLayer
from optimum_tpu.graph.state import Attention, Batch, LayoutOf, Spans

Values = dict[Node, Tensor]  # for some of a graph's inputs
_DOCUMENT_TOKENS = 4400  # several blocks of keys, more than the common windows, and no whole number of pages
_SCORE_DEVIATION = 3.0  # which lets a few keys decide each result, so that one wrong key shows
_POOL_NUMBERS = 2**20


@dataclass(frozen=True)
class Trial:
    graph: Graph  # gives the largest error, relative to the largest expected value
    steps: list[Values]  # it is run on each


@dataclass(frozen=True)
class Comparison:
    document: Values
    reference: Graph
    expected: Node  # the input by which trials take the reference's result
    trials: list[Trial]


def comparison(layer: KernelLayer, limits: Limits, layout_of: LayoutOf) -> Comparison:
    """Tries the steps for which kernels choose different blocks: the smallest, a full batch, and the largest."""
    buckets = limits.token_buckets
    full_batch = next(tokens for tokens in buckets if tokens >= limits.max_batch_size)
    sizes = sorted({buckets[0], full_batch, buckets[-1]})
    if isinstance(layer, Attention):
        return _attention(layer, sizes, limits, layout_of)
    return _experts(layer, sizes)


class _Document:
    """Makes inputs, and holds their values."""

    def __init__(self) -> None:
        self.values: Values = {}
        self.random = np.random.default_rng(0)

    def given(self, value: np.ndarray, dtype: torch.dtype = torch.int32) -> Node:
        node = b.placeholder("", value.shape, dtype)
        self.values[node] = torch.from_numpy(value).to(dtype)
        return node

    def normal(self, shape: tuple[int, ...], dtype: torch.dtype, deviation: float = 1.0) -> Node:
        """The devices pick its rows from a small pool, since a layer's experts can take gigabytes."""
        width = shape[-1]
        pool = self.random.normal(0, deviation, (_POOL_NUMBERS // width, width))
        picks = self.random.integers(len(pool), size=shape[:-1])
        return b.take(self.given(pool, dtype), 0, self.given(picks))


def _attention(layer: Attention, sizes: list[int], limits: Limits, layout_of: LayoutOf) -> Comparison:
    document, page_size = _Document(), limits.page_size
    length = min(limits.max_total_tokens, _DOCUMENT_TOKENS)
    query_deviation = _SCORE_DEVIATION / (layer.scale * layer.key_size**0.5)
    q = document.normal((length, layer.heads, layer.key_size), layer.dtype, query_deviation)
    k = document.normal((length, layer.kv_heads, layer.key_size), layer.dtype)
    v = document.normal((length, layer.kv_heads, layer.value_size), layer.dtype)
    sinks = [document.given(document.random.normal(8, 2, layer.heads), torch.float32)] if layer.sinks else []
    # The document lies in shuffled pages. Page 0, to which the rest of a table points, holds NaN.
    pages = 1 + document.random.permutation(-(-length // page_size))

    def describe(spans: Spans, tokens: int) -> Batch:
        table = np.zeros((limits.max_batch_size, limits.pages_per_sequence), np.int32)
        for row, (_, stop) in zip(table, spans):
            used = -(-stop // page_size)
            row[:used] = pages[:used]
        return Batch.of(spans, tokens, table, page_size, len(pages) + 1)

    whole = Batch(*map(document.given, describe([(0, length)], length)))

    def attend(layer: Attention, batch: Batch) -> Node:
        layout = layout_of(layer)
        cache = b.expand(b.scalar(nan, layout.dtype), (len(pages) + 1, page_size, *layout.row))
        cache = b.like(cache, "write_cache", cache, k, v, *whole, layer=layer)
        queries = b.take(q, 0, batch.positions)
        shape = queries.resized(2, layer.value_size)
        return b.like(queries, "paged_attention", cache, queries, *batch, *sinks, shape=shape, layer=layer)

    reference = attend(replace(layer, tuned=False), whole)
    expected = b.placeholder("expected", reference.shape, reference.dtype)

    def trial(tokens: int) -> Trial:
        sequences = min(tokens, limits.max_batch_size)
        shapes = Batch.shapes(tokens, sequences, limits.pages_per_sequence)
        batch = Batch(*(b.placeholder("", shape, torch.int32) for shape in shapes))
        real = b.reshape(b.pointwise("lt", batch.pages, len(pages) + 1), (tokens, 1, 1))
        wanted = b.take(expected, 0, batch.positions)
        result = b.where(real, attend(layer, batch), wanted, layer.dtype)  # padding may come out as anything
        steps = [describe(spans, tokens) for spans in _awkward_steps(tokens, sequences, length, document.random)]
        return Trial(_error(result, wanted, expected), [dict(zip(batch, map(torch.from_numpy, x))) for x in steps])

    return Comparison(document.values, closed(reference), expected, [trial(tokens) for tokens in sizes])


def _awkward_steps(tokens: int, sequences: int, length: int, random: np.random.Generator) -> list[Spans]:
    """Returns a step of decodes, one of a single prompt, and one with both and some padding."""
    mixed = [1] * (sequences // 2) + [max(1, tokens // 3), max(1, tokens // 8)]
    steps = []
    for sizes in ([1] * sequences, [tokens], mixed[:sequences]):
        sizes = [min(size, length) for size in sizes]
        starts = [int(random.integers(length - size + 1)) for size in sizes]
        starts[-1] = 0
        starts[0] = length - sizes[0]
        steps.append([(start, start + size) for start, size in zip(starts, sizes)])
    return steps


def _experts(layer: GroupedProduct, sizes: list[int]) -> Comparison:
    document, length = _Document(), max(sizes)
    routes = (length, layer.experts_per_token)
    x = document.normal((*routes, layer.inputs), layer.dtype)
    weight_deviation = layer.inputs**-0.5 if layer.weight_dtype.is_floating_point else 20.0
    weight = document.normal((layer.experts, layer.inputs, layer.outputs), layer.weight_dtype, weight_deviation)
    gates = document.given(document.random.random(routes), torch.float32)
    # Some experts are busy and some idle. The last id stands for another device's expert.
    popularity = document.random.dirichlet(np.full(layer.experts, 0.5))
    ids = document.given(document.random.choice(layer.experts + 1, routes, p=[*(0.9 * popularity), 0.1]))

    def multiply(tuned: bool, pick: Callable[[Node], Node]) -> Node:
        own_ids, settings = pick(ids), {"experts": layer.experts}
        count = prod(own_ids.shape)
        rows = Node("dispatch", (pick(x), own_ids), (count, layer.inputs), layer.dtype, None, settings)
        shape, dtype = (count, layer.outputs), layer.result_dtype
        rows = Node("grouped_linear", (rows, weight, own_ids), shape, dtype, None, {"tuned": tuned})
        return Node("combine", (rows, pick(gates), own_ids), (own_ids.shape[0], layer.outputs), dtype, None, settings)

    reference = multiply(False, lambda node: node)
    expected = b.placeholder("expected", reference.shape, reference.dtype)

    def trial(tokens: int) -> Trial:
        chosen = b.placeholder("", (tokens,), torch.int32)
        result = multiply(True, lambda node: b.take(node, 0, chosen))
        steps = [{chosen: torch.from_numpy(document.random.integers(length, size=tokens)).int()} for _ in range(3)]
        return Trial(_error(result, b.take(expected, 0, chosen), expected), steps)

    return Comparison(document.values, closed(reference), expected, [trial(tokens) for tokens in sizes])


def _error(result: Node, wanted: Node, expected: Node) -> Graph:
    def largest(x: Node) -> Node:
        sizes = b.pointwise("abs", b.reshape(x, (prod(x.shape),)), dtype=torch.float32)
        finite = b.pointwise("lt", sizes, inf)  # a maximum may pass over NaN
        return b.reduce("amax", b.where(finite, sizes, inf, torch.float32), 0)

    difference = b.pointwise("sub", result, wanted, dtype=torch.float32)
    return closed(b.pointwise("div", largest(difference), largest(expected)))
