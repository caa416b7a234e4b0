"""The programs that a step is made of. They compile apart, so their shapes add up and do not multiply.

Stages pass arrays to each other by name, and the arrays stay on the devices:

    layers      batch, tokens, caches  ->  caches, hidden      one for each token bucket
    head        hidden, rows           ->  tokens, logits      this and the rest: one for each row bucket
    adjust, constrain, temperature, top_k, top_p, typical      scores -> scores
    draw        scores                 ->  tokens
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import MAX_TOP_LOGPROBS
from optimum_tpu.executor import sampling
from optimum_tpu.executor.packing import Field, Tokens, packed_size, unpack
from optimum_tpu.graph import build as b
from optimum_tpu.graph import saved
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.check import checked
from optimum_tpu.graph.ir import Graph, Node, closed
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes import state
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.state import AllTokens, PerSequence, Retention

SAMPLER = ("adjust", "constrain", "temperature", "top_k", "top_p", "typical", "draw")
LOGPROBS = ("logprobs", "top_ids", "top_logprobs")  # the arrays that the stage `logprobs` writes
_int = partial(b.placeholder, dtype=torch.int32)
_float = partial(b.placeholder, dtype=torch.float32)


@dataclass(frozen=True)
class Stage:
    graph: Graph
    writes: tuple[str, ...]  # a name for each output

    @classmethod
    def of(cls, outputs: dict[str, Node], in_place: dict[Node, Node] | None = None) -> "Stage":
        """Makes a stage from its named outputs, and the new values of the inputs that it updates in place."""
        in_place = in_place or {}
        outputs = outputs | {old.name: new for old, new in in_place.items()}
        # XLA pairs donated inputs with outputs by their order. In any other order, it would copy the caches around.
        donated = tuple(in_place)
        return cls(replace(closed(*outputs.values(), first=donated), donated=donated), tuple(outputs))


class Stages:
    """Has a method for each stage, which takes its bucket."""

    def __init__(self, parts: Parts, limits: Limits, state_of: state.StateOf) -> None:
        self.parts = parts
        self.limits = limits
        self.width = parts.vocab_width
        self.constants = {"ids": b.table(np.arange(limits.devices * self.width).reshape(-1, self.width))}
        self._state_of = state_of
        self._ids = _int("ids", (self.width,), per_device=True)

        # What lasts from step to step.
        pool_shapes: dict[Retention, tuple[int, ...]] = {
            AllTokens(): (limits.pages, limits.page_size),
            PerSequence(): (limits.state_slots + 1,),  # the last holds zeros
        }
        self._states = state.placeholders(state.find_states(parts.layers, state_of), pool_shapes)
        self._tokens = _int("tokens", (limits.row_buckets[-1],))
        row = parts.head.inputs[0]
        self._hidden = b.placeholder("hidden", row.type.shape_for(limits.token_buckets[-1]), row.dtype, row.per_device)
        history = (limits.max_batch_size + 1, self.width)  # the last stays empty, for rows that need none
        self._seen = _int("seen", history, per_device=True)
        self._bias = _float("bias", history, per_device=True)

    def build(self, name: str, size: int) -> Stage:
        stage: Stage = getattr(self, name)(size)
        checked(stage.graph, f"building the stage `{name}`")
        return stage

    def reset(self, _: int) -> Stage:
        arrays = (*chain(*self._states), self._hidden, self._seen, self._bias, self._tokens)
        return Stage.of({x.name: b.full(x.type, 0, x.per_device) for x in arrays})

    def layers(self, bucket: int) -> Stage:
        def cut(packed: Node, field: Field) -> Node:
            return b.reshape(b.narrow(packed, 0, field.start, field.stop), field.shape)

        packed = _int("batch", (packed_size(self.limits, bucket),))
        tokens, batch = unpack(packed, self.limits, bucket, cut)
        layers = closed(*self.parts.layers.sized(bucket).applied(self._token_ids(tokens), batch.positions))
        hidden, states = state.with_state(layers, self._state_of, self._states, batch)
        in_place = dict(zip(chain(*self._states), chain(*states)))
        # In place: XLA keeps temporaries in an output's memory, and a GPU's launch is slow when their addresses move.
        in_place[self._hidden] = b.overwrite(self._hidden, hidden)
        return Stage.of({}, in_place)

    def _token_ids(self, tokens: Tokens) -> Node:
        drawn = b.pointwise(Op.MAXIMUM, b.take(self._tokens, 0, tokens.pending_rows), 0)  # it may be NO_TOKEN
        return b.where(b.pointwise(Op.EQ, tokens.is_pending, 1), drawn, tokens.ids, torch.int32)

    def head(self, rows: int) -> Stage:
        (logits,) = self.parts.head.sized(rows).applied(b.take(self._hidden, 0, _int("rows", (rows,))))
        tokens, logits = _traced(
            sampling.greedy,
            logits,
            self._ids,
            vocab_size=self.limits.vocab_size,
            devices=self.limits.devices,
            size=self._tokens.shape[0],
        )
        return Stage.of({"tokens": tokens, "logits": logits})

    def gather(self, rows: int) -> Stage:
        logits = b.all_gather(self._split_by_vocabulary("logits", rows), 1, self.limits.devices)
        return Stage.of({"gathered": b.narrow(logits, 1, 0, self.limits.vocab_size)})

    def logprobs(self, rows: int) -> Stage:
        inputs = (self._split_by_vocabulary("logits", rows), self._ids, self._tokens)
        outputs = _traced(sampling.logprobs, *inputs, devices=self.limits.devices, top=MAX_TOP_LOGPROBS)
        return Stage.of(dict(zip(LOGPROBS, outputs)))

    def load_history(self, _: int) -> Stage:
        seen_row = _int("seen_row", (1, self.width), per_device=True)
        bias_row = _float("bias_row", (1, self.width), per_device=True)
        seen, bias = _traced(sampling.load_history, _int("index", (1,)), seen_row, bias_row, self._seen, self._bias)
        return Stage.of({}, {self._seen: seen, self._bias: bias})

    def adjust(self, rows: int) -> Stage:
        scores = self._split_by_vocabulary("scores", rows)
        uploads = (_int("indices", (rows,)), _int("newest", (rows,)), _float("penalties", (rows, 3)))
        scores, seen = _traced(sampling.adjust, scores, self._ids, *uploads, self._bias, self._seen)
        return Stage.of({"scores": scores}, {self._seen: seen})

    def constrain(self, rows: int) -> Stage:
        words = _int("words", (rows, self.width // 32), per_device=True)
        (scores,) = _traced(sampling.constrain, self._split_by_vocabulary("scores", rows), words)
        return Stage.of({"scores": scores})

    def temperature(self, rows: int) -> Stage:
        inputs = (self._split_by_vocabulary("scores", rows), self._column("temperature", rows))
        (scores,) = _traced(sampling.apply_temperature, *inputs, devices=self.limits.devices)
        return Stage.of({"scores": scores})

    def top_k(self, rows: int) -> Stage:
        return self._filter(sampling.top_k, rows, "k")

    def top_p(self, rows: int) -> Stage:
        return self._filter(sampling.top_p, rows, "p", "min_p")

    def typical(self, rows: int) -> Stage:
        return self._filter(sampling.typical, rows, "p")

    def draw(self, rows: int) -> Stage:
        devices = self.limits.devices
        keys = _int("keys", (rows // devices, 2), per_device=True)
        inputs = (self._split_by_row("scores", rows), keys, self._column("noise", rows))
        (tokens,) = _traced(sampling.draw, *inputs, devices=devices, size=self._tokens.shape[0])
        return Stage.of({"tokens": tokens})

    def _filter(self, function: Callable[..., Any], rows: int, *columns: str) -> Stage:
        inputs = (self._split_by_row("scores", rows), *(self._column(name, rows) for name in columns))
        (scores,) = _traced(function, *inputs, bits=self.limits.search_bits)
        return Stage.of({"scores": scores})

    def _split_by_vocabulary(self, name: str, rows: int) -> Node:
        return _float(name, (rows, self.width), per_device=True)

    def _split_by_row(self, name: str, rows: int) -> Node:
        devices = self.limits.devices
        return _float(name, (rows // devices, self.width * devices), per_device=True)

    def _column(self, name: str, rows: int) -> Node:
        return _float(name, (rows // self.limits.devices, 1), per_device=True)


def _traced(function: Callable[..., Any], *inputs: Node, **settings: int) -> tuple[Node, ...]:
    """Applies one of the functions of `sampling.py` to nodes."""
    blanks = [b.placeholder("", x.shape, x.dtype) for x in inputs]
    key = repr((_sampling_source(), function.__name__, [x.type for x in inputs], settings))
    return saved.remembered(key, lambda: trace(partial(function, **settings), blanks)).applied(*inputs)


@cache
def _sampling_source() -> str:
    return Path(sampling.__file__).read_text()
