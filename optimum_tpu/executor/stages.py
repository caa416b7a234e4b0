"""The programs that a step is made of. They compile apart, so their shapes add up and do not multiply.

Stages pass arrays to each other by name, and the arrays stay on the devices:

    layers      batch, tokens, caches  ->  caches, hidden      one for each token bucket
    head        hidden, rows           ->  tokens, logits      this and the rest: one for each row bucket
    adjust, constrain, spread, top_k, top_p, typical           scores -> scores
    draw        scores                 ->  tokens
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import MAX_TOP_LOGPROBS
from optimum_tpu.executor import sampling
from optimum_tpu.graph import build as b
from optimum_tpu.graph import saved, state
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.ir import Graph, Node, closed
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.state import Batch, LayoutOf

SAMPLER = ("adjust", "constrain", "spread", "top_k", "top_p", "typical", "draw")
_int = partial(b.placeholder, dtype=torch.int32)
_float = partial(b.placeholder, dtype=torch.float32)


@dataclass(frozen=True)
class Stage:
    graph: Graph
    writes: tuple[str, ...]  # a name for each output

    @classmethod
    def of(cls, outputs: dict[str, Node], donated: dict[Node, Node] | None = None) -> "Stage":
        """`donated` maps the inputs that are updated in place to their new values."""
        outputs = outputs | {old.attrs["name"]: new for old, new in (donated or {}).items()}
        return cls(closed(*outputs.values(), donated=tuple(donated or ())), tuple(outputs))


@cache
def _fields(limits: Limits, tokens: int) -> list[tuple[int, int, tuple[int, ...]]]:
    shapes = [(tokens,), *Batch.shapes(tokens, min(tokens, limits.max_batch_size), limits.pages_per_sequence)]
    edges = [0, *accumulate(map(prod, shapes))]
    return list(zip(edges, edges[1:], shapes))


def packed_size(limits: Limits, tokens: int) -> int:
    return _fields(limits, tokens)[-1][1]


def _view(packed: np.ndarray, start: int, stop: int, shape: tuple[int, ...]) -> np.ndarray:
    return packed[start:stop].reshape(shape)


def unpack(packed: Any, limits: Limits, tokens: int, cut: Callable[..., Any] = _view) -> tuple[Any, Batch]:
    """A step's token ids and `Batch` travel as one array. `cut(packed, start, stop, shape)` takes out a field."""
    ids, *fields = [cut(packed, *field) for field in _fields(limits, tokens)]
    return ids, Batch(*fields)


def _traced(function: Callable[..., Any], *inputs: Node, **settings: int) -> tuple[Node, ...]:
    blanks = [b.placeholder("", x.shape, x.dtype) for x in inputs]
    source = Path(sampling.__file__).read_text()
    key = repr((source, function.__name__, [(x.shape, x.dtype) for x in inputs], settings))
    return saved.remembered(key, lambda: trace(partial(function, **settings), blanks)).applied(*inputs)


class Stages:
    def __init__(self, parts: Parts, limits: Limits, layout_of: LayoutOf) -> None:
        self.parts, self.limits, self._layout_of = parts, limits, layout_of
        self.width = parts.head.outputs[0].shape[1]  # of a device's run of the vocabulary
        self.constants = {"ids": b.table(np.arange(limits.devices * self.width).reshape(-1, self.width))}
        self._ids = _int("ids", (self.width,), per_device=True)
        self._tokens = _int("tokens", (limits.row_buckets[-1],))
        row = parts.head.inputs[0]
        self._hidden = b.placeholder("hidden", row.sized(limits.token_buckets[-1]), row.dtype, row.per_device)
        self._caches = state.empty_caches(parts.layers, layout_of, limits.pages, limits.page_size)
        slots = (limits.max_batch_size + 1, self.width)  # the last slot stays empty, for rows that need none
        self._seen, self._bias = _int("seen", slots, per_device=True), _float("bias", slots, per_device=True)

    def build(self, name: str, size: int) -> Stage:
        return self._sampler(name, size) if name in SAMPLER else getattr(self, name)(size)

    def reset(self, _: int) -> Stage:
        state = (*self._caches, self._hidden, self._seen, self._bias, self._tokens)
        return Stage.of({x.attrs["name"]: b.like(x, "full", value=0, per_device=x.per_device) for x in state})

    def layers(self, tokens: int) -> Stage:
        def cut(packed: Node, start: int, stop: int, shape: tuple[int, ...]) -> Node:
            return b.reshape(b.narrow(packed, 0, start, stop), shape)

        ids, batch = unpack(_int("batch", (packed_size(self.limits, tokens),)), self.limits, tokens, cut)
        # A negative id names a row of the last draw, which the host has not read yet.
        drawn = b.take(self._tokens, 0, b.pointwise("maximum", b.pointwise("bitwise_not", ids), 0))
        ids = b.where(b.pointwise("lt", ids, 0), b.pointwise("maximum", drawn, 0), ids, torch.int32)
        layers = closed(*self.parts.layers.sized(tokens).applied(ids, batch.positions))
        hidden, caches = state.paged(layers, self._layout_of, self._caches, batch)
        # In place: XLA keeps temporaries in an output's memory, and a GPU's launch is slow when their addresses move.
        hidden = b.like(self._hidden, "overwrite", self._hidden, hidden)
        return Stage.of({}, dict(zip((*self._caches, self._hidden), (*caches, hidden))))

    def head(self, rows: int) -> Stage:
        (logits,) = self.parts.head.sized(rows).applied(b.take(self._hidden, 0, _int("rows", (rows,))))
        settings = {"vocab_size": self.limits.vocab_size, "devices": self.limits.devices, "size": self._tokens.shape[0]}
        return Stage.of(dict(zip(("tokens", "logits"), _traced(sampling.greedy, logits, self._ids, **settings))))

    def gather(self, rows: int) -> Stage:
        logits = b.all_gather(_float("logits", (rows, self.width), per_device=True), 1, self.limits.devices)
        return Stage.of({"gathered": b.narrow(logits, 1, 0, self.limits.vocab_size)})

    def logprobs(self, rows: int) -> Stage:
        logits, settings = _float("logits", (rows, self.width), per_device=True), {"devices": self.limits.devices}
        outputs = _traced(sampling.logprobs, logits, self._ids, self._tokens, top=MAX_TOP_LOGPROBS, **settings)
        return Stage.of(dict(zip(("logprobs", "top_ids", "top_logprobs"), outputs)))

    def load_slot(self, _: int) -> Stage:
        seen, bias = (
            _int("seen_row", (1, self.width), per_device=True),
            _float("bias_row", (1, self.width), per_device=True),
        )
        outputs = _traced(sampling.load_slot, _int("slot", (1,)), seen, bias, self._seen, self._bias)
        return Stage.of({}, dict(zip((self._seen, self._bias), outputs)))

    def _sampler(self, name: str, rows: int) -> Stage:
        devices, bits, function = self.limits.devices, self.limits.search_bits, getattr(sampling, name)
        by_vocabulary = _float("scores", (rows, self.width), per_device=True)
        by_row = _float("scores", (rows // devices, self.width * devices), per_device=True)

        def column(name: str) -> Node:
            return _float(name, (rows // devices, 1), per_device=True)

        match name:
            case "adjust":
                uploads = (_int("slots", (rows,)), _int("newest", (rows,)), _float("penalties", (rows, 3)))
                scores, seen = _traced(function, by_vocabulary, self._ids, *uploads, self._bias, self._seen)
                return Stage.of({"scores": scores}, {self._seen: seen})
            case "draw":
                keys, size = _int("keys", (rows // devices, 2), per_device=True), self._tokens.shape[0]
                return Stage.of(
                    {"tokens": _traced(function, by_row, keys, column("noise"), devices=devices, size=size)[0]}
                )
            case "constrain":
                (scores,) = _traced(function, by_vocabulary, _int("words", (rows, self.width // 32), per_device=True))
            case "spread":
                (scores,) = _traced(function, by_vocabulary, column("temperature"), devices=devices)
            case "top_p":
                (scores,) = _traced(function, by_row, column("p"), column("min_p"), bits=bits)
            case _:
                (scores,) = _traced(function, by_row, column("limit"), bits=bits)
        return Stage.of({"scores": scores})
