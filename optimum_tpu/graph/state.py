"""Gives attention a paged cache, and defines how a step's sequences are described to it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from optimum_tpu.graph import build as b
from optimum_tpu.graph.ir import Graph, Node, dtype_name

Spans = list[tuple[int, int]]  # for each sequence, the positions at which its chunk starts and stops


class Batch(NamedTuple):
    """int32 arrays for a step of T tokens in up to S sequences. The tokens of a sequence are adjacent."""

    positions: Any  # [T]
    pages: Any  # [T]: where each token is written; past the last page for padding
    owners: Any  # [T]: each token's sequence
    starts: Any  # [S + 1]: each sequence's first token; from the last sequence on, the number of real tokens
    lengths: Any  # [S]: tokens in the cache once this step's are written
    table: Any  # [S, pages of the longest allowed sequence]
    count: Any  # [1]: sequences, at least one
    decodes: Any  # [1]: how many of them, from the first on, have a single token

    @classmethod
    def shapes(cls, tokens: int, sequences: int, pages: int) -> "Batch":
        return cls((tokens,), (tokens,), (tokens,), (sequences + 1,), (sequences,), (sequences, pages), (1,), (1,))

    @classmethod
    def of(cls, spans: Spans, tokens: int, table: np.ndarray, page_size: int, pages: int) -> "Batch":
        """Describes a step of `tokens` tokens, padding included, on a cache of `pages` pages."""
        positions = np.concatenate([np.arange(start, stop) for start, stop in spans])
        sizes = np.array([stop - start for start, stop in spans])
        owners = np.arange(len(spans)).repeat(sizes)
        sequences = min(tokens, len(table))

        def padded(values: Any, size: int, padding: int = 0) -> np.ndarray:
            return np.pad(values, (0, size - len(values)), constant_values=padding).astype(np.int32)

        return cls(
            positions=padded(positions, tokens),
            pages=padded(table[owners, positions // page_size], tokens, pages),
            owners=padded(owners, tokens),
            starts=padded([0, *sizes.cumsum()], sequences + 1, len(positions)),
            lengths=padded([stop for _, stop in spans], sequences),
            table=table[:sequences].astype(np.int32),
            count=np.array([len(spans)], np.int32),
            decodes=np.array([(sizes == 1).cumprod().sum()], np.int32),
        )


@dataclass(frozen=True)
class Attention:
    """One device's share of an attention layer."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    scale: float
    softcap: float | None = None
    window: int | None = None  # a token sees this many tokens, itself included
    chunk: int | None = None  # or only the tokens in its own chunk of this size
    sinks: bool = False
    tuned: bool = True  # whether a tuned kernel may serve it

    @classmethod
    def of(cls, node: Node) -> "Attention":
        q, k, v, *sinks = node.inputs
        return cls(q.shape[1], k.shape[1], k.shape[2], v.shape[2], q.dtype, sinks=bool(sinks), **node.attrs)

    def __str__(self) -> str:
        traits = [f"{self.heads} heads of {self.key_size}", f"{self.kv_heads} cached", dtype_name(self.dtype)]
        traits += [f"{name} {value}" for name in ("window", "chunk", "softcap") if (value := getattr(self, name))]
        if self.sinks:
            traits.append("sinks")
        return f"attention ({', '.join(traits)})"


class Layout(NamedTuple):
    path: str  # the kernel that serves the layer
    row: tuple[int, ...]  # the shape of one token's keys and values in its cache
    dtype: torch.dtype


LayoutOf = Callable[[Attention], Layout]


def caches(layers: Graph, layout_of: LayoutOf) -> dict[tuple[Node, Node, Layout], list[Node]]:
    """The attention nodes that use each cache. Layers that read the same keys and values share one."""
    users: dict[tuple[Node, Node, Layout], list[Node]] = {}
    for node in layers.body:
        if node.op == "attention":
            users.setdefault((node.inputs[1], node.inputs[2], layout_of(Attention.of(node))), []).append(node)
    return users


def token_bytes(layers: Graph, layout_of: LayoutOf) -> int:
    """What a token takes in one device's caches."""
    return sum(prod(layout.row) * layout.dtype.itemsize for _, _, layout in caches(layers, layout_of))


def empty_caches(layers: Graph, layout_of: LayoutOf, pages: int, page_size: int) -> list[Node]:
    return [
        b.placeholder(f"cache{i}", (pages, page_size, *layout.row), layout.dtype, per_device=True)
        for i, (_, _, layout) in enumerate(caches(layers, layout_of))
    ]


def paged(layers: Graph, layout_of: LayoutOf, before: list[Node], batch: Batch) -> tuple[Node, list[Node]]:
    """Returns the hidden states, and the caches `before` with this step's keys and values written.

    `write_cache(cache, k, v, *batch)` gives the new cache; `paged_attention(cache, q, *batch, [sinks])` reads it.
    """
    cache_of = {node: i for i, users in enumerate(caches(layers, layout_of).values()) for node in users}
    after = list(before)
    real = b.unsqueeze(b.pointwise("lt", batch.pages, before[0].shape[0]), 1)
    routes: dict[Node, Node] = {}
    new = {node: node for node in layers.inputs}
    for node in layers.body:
        inputs = [new[x] for x in node.inputs]
        if node.op == "attention":
            (q, k, v, *sinks), i, layer = inputs, cache_of[node], Attention.of(node)
            if after[i] is before[i]:
                after[i] = b.like(before[i], "write_cache", before[i], k, v, *batch, layer=layer)
            new[node] = b.like(node, "paged_attention", after[i], q, *batch, *sinks, layer=layer)
            continue
        if node.op in ("dispatch", "grouped_linear", "combine"):  # padding is routed to no expert
            inputs[-1] = routes.setdefault(inputs[-1], b.where(real, inputs[-1], node.attrs["experts"], torch.int32))
        new[node] = node.with_inputs(inputs)
    return new[layers.outputs[0]], after
