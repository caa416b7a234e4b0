"""The programs that a step is made of. They compile apart, so their shapes add up and do not multiply.

A step runs `layers`, compiled for each token bucket, and then `head` or one of `SAMPLERS`, for each row bucket.
Stages pass arrays to each other by name, and the arrays stay on the devices:

    layers      batch, tokens, caches                          ->  caches, hidden, the next batch
    head        hidden, places                                 ->  logits, tokens, drawn
    a sampler   the same, settings, turns, words, histories    ->  the same, histories, the next turns
    logprobs    logits, tokens                                 ->  logprobs
    advance     batch, tokens, the drafts ahead                ->  the next batch and turns of a step with drafts

A step in which embeddings are given, or hidden states are wanted, runs a variant of `layers`. That is traced and
compiled when it is first needed, runs on the same weights and caches, and also writes `states`.

A stage leaves behind what its next repeat needs, so the repeats of a step take no upload. Whatever is large is updated
in place, so the host can queue many repeats without taking memory for each.
"""

from collections.abc import Callable
from itertools import chain
from math import prod

import numpy as np
import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.request import NoSuchVariantError
from optimum_tpu.errors import UnsupportedError
from optimum_tpu.executor.advancing import advance_stage
from optimum_tpu.executor.drawing import DrawingStages
from optimum_tpu.executor.packing import Tokens, packed_size, repeated, unpack
from optimum_tpu.executor.stage import Stage, rows_like
from optimum_tpu.graph import build as b
from optimum_tpu.graph.check import checked
from optimum_tpu.graph.ir import Graph, Node, closed
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes import state
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.variants import PLAIN, Variant

LayersOf = Callable[[Variant], Graph]
_VARIANTS = {
    "layers_with_last": Variant(taps="last"),
    "layers_with_all": Variant(taps="all"),
    "embedded_layers": Variant(takes_embeddings=True),
    "embedded_layers_with_last": Variant(takes_embeddings=True, taps="last"),
    "embedded_layers_with_all": Variant(takes_embeddings=True, taps="all"),
}
_NAMES = {variant: name for name, variant in _VARIANTS.items()}


class Stages:
    """Has a method for each stage, which takes its bucket. Those that follow the layers are in `DrawingStages`."""

    def __init__(
        self, parts: Parts, limits: Limits, state_of: state.StateOf, layers_of: LayersOf | None = None
    ) -> None:
        self.parts = parts
        self.limits = limits
        self.width = parts.vocab_width
        self.constants = {"ids": b.table(np.arange(limits.devices * self.width).reshape(-1, self.width))}
        self._state_of = state_of
        self._layers_of = layers_of
        self._variants = {PLAIN: parts.layers}
        self._refusals: dict[Variant, str] = {}  # kept, or each request would have the model traced again

        # What lasts from step to step.
        pool_shapes: dict[int | None, tuple[int, ...]] = {None: (limits.state_slots + 1,)}  # the last slot holds zeros
        for pool, pages in enumerate(limits.pool_pages):
            pool_shapes[pool] = (pages, limits.page_size)
        layout = state.find_layout(parts.layers, state_of)
        assert layout.tables == limits.tables
        self._stores = state.placeholders(layout, pool_shapes)
        self._hidden = rows_like("hidden", parts.head.inputs[0], limits.token_buckets[-1])
        self._drawing = DrawingStages(parts, limits, self._hidden)

    @property
    def has_pages(self) -> bool:
        """Whether any layer keeps its tokens. If none does, there is no page to copy."""
        return any(store.pool is not None for store in self._stores)

    def prepare(self, variant: Variant) -> Graph:
        """Returns a variant's layers, which are traced at the first call. Raises if the model has no such form."""
        if variant not in self._variants and variant not in self._refusals:
            assert self._layers_of
            try:
                self._variants[variant] = self._layers_of(variant)
            except UnsupportedError as error:
                self._refusals[variant] = str(error)
        if variant in self._refusals:
            raise NoSuchVariantError(self._refusals[variant])
        return self._variants[variant]

    def names_for(self, variant: Variant) -> list[str]:
        """Returns the stages that run a variant. In most models the last hidden state is just what the head reads."""
        if variant.taps == "last" and len(set(self.prepare(variant).outputs)) == 1:
            return [*self.names_for(Variant(variant.takes_embeddings)), "copy_hidden"]
        return [_NAMES.get(variant, "layers")]

    def build(self, name: str, size: int) -> Stage:
        if name in _VARIANTS:
            stage = self.layers(size, _VARIANTS[name])
        else:
            stage = getattr(self if hasattr(self, name) else self._drawing, name)(size)
        checked(stage.graph, f"building the stage `{name}`")
        return stage

    def reset(self, _: int) -> Stage:
        arrays = (*chain(*self._stores.values()), self._hidden, *self._drawing.lasting)
        return Stage.of({x.name: b.full(x.type, 0, x.per_device) for x in arrays})

    def layers(self, bucket: int, variant: Variant = PLAIN) -> Stage:
        packed = b.placeholder("batch", (packed_size(self.limits, bucket),), torch.int32)
        tokens, batches = unpack(packed, self.limits, bucket)
        given = {"tokens": self._token_ids(tokens), "positions": batches[0].positions, "adapters": tokens.adapters}
        layers = self.prepare(variant).sized(bucket)
        layers = closed(*layers.applied(*(given.get(x.name) or _uploadable(x) for x in layers.inputs)))
        (hidden, *taps), stores = state.with_state(layers, self._state_of, self._stores, batches)
        in_place = dict(zip(chain(*self._stores.values()), chain(*stores.values())))
        # In place: XLA keeps temporaries in an output's memory, and a GPU's launch is slow when their addresses move.
        in_place[self._hidden] = b.overwrite(self._hidden, hidden)
        in_place[packed] = repeated(tokens, batches, self.limits)
        return Stage.of({"states": _side_by_side(taps)} if taps else {}, in_place)

    def advance(self, bucket: int) -> Stage:
        return advance_stage(self.limits, bucket, self._drawing.tokens)

    def copy_hidden(self, bucket: int) -> Stage:
        return Stage.of({"states": b.narrow(self._hidden, 0, 0, bucket)})

    def table_rows(self, rows: int) -> Stage:
        """Reads the input embedding's rows for `table_ids`."""
        layers = self.prepare(Variant(taps="table")).sized(rows)
        _, table = layers.applied(b.placeholder("table_ids", (rows,), torch.int32))
        return Stage.of({"table_rows": b.cast(table, torch.float32)})

    def _token_ids(self, tokens: Tokens) -> Node:
        drawn = b.pointwise(Op.MAXIMUM, b.take(self._drawing.tokens, 0, tokens.pending_rows), 0)  # it may be NO_TOKEN
        return b.where(b.pointwise(Op.EQ, tokens.is_pending, 1), drawn, tokens.ids, torch.int32)

    def copy_page(self, pool: int) -> Stage:
        arrays = chain(*(arrays for store, arrays in self._stores.items() if store.pool == pool))
        source_and_target = b.placeholder("pages", (2,), torch.int32)
        source = b.narrow(source_and_target, 0, 0, 1)
        target = b.narrow(source_and_target, 0, 1, 2)
        return Stage.of({}, {pages: b.put(pages, b.take(pages, 0, source), target) for pages in arrays})


def _uploadable(x: Node) -> Node:
    """Returns an input of the layers as the host can give it. NumPy has no bfloat16."""
    types = {"embeddings": torch.float32, "is_embedded": torch.int32}
    return b.cast(b.placeholder(x.name, x.shape, types[x.name]), x.dtype) if x.name in types else x


def _side_by_side(taps: list[Node]) -> Node:
    """Joins each layer's `[T, ...]` into one matrix, since the host pays for each array that it reads."""
    return b.cat([b.reshape(b.cast(x, taps[-1].dtype), (x.shape[0], prod(x.shape[1:]))) for x in taps], 1)
