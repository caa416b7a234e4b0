"""The stages that follow the layers: from hidden states to tokens and logprobs, by the functions of `sampling.py`."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from optimum_tpu.engine.limits import MAX_REPEATS, Limits
from optimum_tpu.engine.request import MAX_TOP_LOGPROBS
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS
from optimum_tpu.executor import sampling
from optimum_tpu.executor.stage import Stage, rows_like
from optimum_tpu.graph import build as b
from optimum_tpu.graph import saved
from optimum_tpu.graph.capture.trace import trace
from optimum_tpu.graph.ir import Graph, Node
from optimum_tpu.graph.ops import Op
from optimum_tpu.graph.passes.parts import Parts
from optimum_tpu.graph.tensors import TensorType

SAMPLERS = ("sample", "sample_shortlist", "sample_top_p", "sample_any")  # by the filters that they can apply
HISTORY_ENTRIES = 512  # that are uploaded at a time. A whole history would take the host longer than a short prompt.
_int = partial(b.placeholder, dtype=torch.int32)
_float = partial(b.placeholder, dtype=torch.float32)


class Settings(NamedTuple):
    """The columns of a sampler's `settings`, which are float32 and have a row for each draw."""

    history: Any  # the index of the row's history and biases
    repetition_penalty: Any = 1.0
    frequency_penalty: Any = 0.0
    presence_penalty: Any = 0.0
    noise: Any = 0.0  # 0 for a greedy row, and otherwise 1
    temperature: Any = 1.0
    top_k: Any = 0.0
    top_p: Any = 1.0
    min_p: Any = 0.0
    typical_p: Any = 1.0


class DrawingStages:
    def __init__(self, parts: Parts, limits: Limits, hidden: Node) -> None:
        self.parts = parts
        self.limits = limits
        self.width = parts.vocab_width
        self._hidden = hidden
        self._ids = _int("ids", (self.width,), per_device=True)

        most_rows = limits.row_buckets[-1]
        history = (limits.max_batch_size + 1, self.width)  # the last stays empty, for rows that need none
        self.tokens = _int("tokens", (most_rows,))
        self._logits = rows_like("logits", parts.head.outputs[0], most_rows)
        self._drawn = _int("drawn", (MAX_REPEATS, most_rows))  # the tokens of the last repeats, the latest last
        self._histories = _int("histories", history, per_device=True)
        self._biases = _float("biases", history, per_device=True)
        self.lasting = (self._logits, self.tokens, self._drawn, self._histories, self._biases)  # from step to step

    def head(self, rows: int) -> Stage:
        """Computes the logits, and draws the best token of each row. The samplers compute them too."""
        logits = self._logits_at_places(rows)
        tokens = _traced(sampling.greedy, self._scores(logits), self._ids, devices=self.limits.devices)
        return self._drawing(logits, tokens, {})

    def sample(self, rows: int) -> Stage:
        return self._sampler(rows, lambda scores, _: scores)

    def sample_shortlist(self, rows: int) -> Stage:
        return self._sampler(rows, lambda scores, x: _filtered(sampling.shortlist, scores, x.top_k, x.top_p, x.min_p))

    def sample_top_p(self, rows: int) -> Stage:
        return self._sampler(rows, self._top_p)

    def sample_any(self, rows: int) -> Stage:
        return self._sampler(rows, self._every_filter)

    def sample_after_drafts(self, rows: int) -> Stage:
        """Lets penalties count the drafts before each row. Without penalties, any sampler verifies drafts."""
        return self._sampler(rows, self._every_filter, _int("drafts", (rows, MAX_DRAFTS)))

    def gather(self, rows: int) -> Stage:
        logits = b.all_gather(b.cast(b.narrow(self._logits, 0, 0, rows), torch.float32), 1, self.limits.devices)
        return Stage.of({"gathered": b.narrow(logits, 1, 0, self.limits.vocab_size)})

    def logprobs(self, rows: int) -> Stage:
        inputs = (self._scores(b.narrow(self._logits, 0, 0, rows)), self._ids, self.tokens)
        logprobs = _traced(sampling.logprobs, *inputs, devices=self.limits.devices, top=MAX_TOP_LOGPROBS)
        return Stage.of({"logprobs": logprobs})

    def load_history(self, _: int) -> Stage:
        """Takes pairs: first the history's index and whether to keep its entries, then each token and its entry."""
        pairs = _int("history", (1 + HISTORY_ENTRIES, 2))
        firsts, seconds = (b.reshape(b.narrow(pairs, 1, i, i + 1), pairs.shape[:1]) for i in range(2))
        index, keeps = (b.narrow(x, 0, 0, 1) for x in (firsts, seconds))
        tokens, entries = (b.narrow(x, 0, 1, pairs.shape[0]) for x in (firsts, seconds))
        history = _traced(sampling.record, b.take(self._histories, 0, index), keeps, tokens, entries, self._ids)
        return Stage.of({}, {self._histories: b.put(self._histories, history, index)})

    def load_bias(self, _: int) -> Stage:
        bias = _float("bias", (1, self.width), per_device=True)
        return Stage.of({}, {self._biases: b.put(self._biases, bias, _int("index", (1,)))})

    def _logits_at_places(self, rows: int) -> Node:
        (logits,) = self.parts.head.sized(rows).applied(b.take(self._hidden, 0, _int("places", (rows,))))
        return logits

    def _scores(self, logits: Node) -> Node:
        return _traced(sampling.widen, logits, self._ids, vocab_size=self.limits.vocab_size)

    def _top_p(self, scores: Node, settings: Settings) -> Node:
        return _filtered(sampling.top_p, scores, settings.top_p, settings.min_p, bits=self.limits.search_bits)

    def _every_filter(self, scores: Node, settings: Settings) -> Node:
        scores = _filtered(sampling.top_k, scores, settings.top_k, bits=self.limits.search_bits)
        scores = self._top_p(scores, settings)
        return _filtered(sampling.typical, scores, settings.typical_p, bits=self.limits.search_bits)

    def _sampler(self, rows: int, apply_filters: Callable[[Node, Settings], Node], drafts: Node | None = None) -> Stage:
        """Builds a whole sampler. A row without penalties or a mask reads a shared, empty one, which costs little."""
        devices = self.limits.devices
        table = _float("settings", (rows, len(Settings._fields)))
        settings = _columns(table)
        # For each repeat and each row: the two words of its noise's key, and whether EOS is still held back.
        turns = _int("turns", (MAX_REPEATS, rows, 3))
        turn = b.reshape(b.narrow(turns, 0, 0, 1), (rows, 3))
        words = _int("words", (rows, self.width // 32), per_device=True)

        logits = self._logits_at_places(rows)
        indices = b.reshape(b.cast(settings.history, torch.int32), (rows,))
        history = b.take(self._histories, 0, indices)
        if drafts:
            history = _traced(sampling.with_drafts, history, drafts, self._ids)
        bias = b.take(self._biases, 0, indices)
        penalties = (settings.repetition_penalty, settings.frequency_penalty, settings.presence_penalty)
        scores = _traced(sampling.adjust, self._scores(logits), history, bias, b.narrow(turn, 1, 2, 3), *penalties)
        scores = _traced(sampling.constrain, scores, words)

        settings = _columns(self._own_rows(table))
        scores = _traced(sampling.apply_temperature, scores, settings.temperature, devices=devices)
        scores = apply_filters(scores, settings)
        keys = b.narrow(self._own_rows(turn), 1, 0, 2)
        tokens = _traced(sampling.draw, scores, keys, settings.noise, devices=devices)

        if drafts:
            histories = _traced(sampling.count_accepted, self._histories, indices, tokens, drafts, self._ids)
        else:
            histories = _traced(sampling.count, self._histories, indices, tokens, self._ids)
        next_turns = _shifted(turns, b.narrow(turns, 0, 0, 1))
        return self._drawing(logits, tokens, {self._histories: histories, turns: next_turns})

    def _own_rows(self, table: Node) -> Node:
        """Returns the rows whose whole scores this device has after `apply_temperature`."""
        if self.limits.devices == 1:
            return table
        share = table.shape[0] // self.limits.devices
        device = b.pointwise(Op.FLOOR_DIVIDE, b.narrow(self._ids, 0, 0, 1), self.width)
        return b.take(table, 0, b.pointwise(Op.ADD, b.pointwise(Op.MUL, device, share), b.arange(share)))

    def _drawing(self, logits: Node, tokens: Node, in_place: dict[Node, Node]) -> Stage:
        """Returns the stage that leaves these logits and tokens for later stages, and the tokens for the host."""
        tokens = b.overwrite(self.tokens, tokens)
        in_place = {self._logits: b.overwrite(self._logits, logits), self.tokens: tokens, **in_place}
        return Stage.of({"drawn": _shifted(self._drawn, b.unsqueeze(tokens, 0))}, in_place)


def _columns(table: Node) -> Settings:
    return Settings(*(b.narrow(table, 1, column, column + 1) for column in range(table.shape[1])))


def _shifted(queue: Node, last: Node) -> Node:
    """Drops an array's first row, and appends `last`."""
    return b.cat([b.narrow(queue, 0, 1, queue.shape[0]), last], 0)


def _traced(function: Callable[..., Any], *inputs: Node, **settings: int) -> Node:
    """Applies one of the functions of `sampling.py` to nodes."""
    (result,) = _graph_of(function, tuple(x.type for x in inputs), **settings).applied(*inputs)
    return result


def _filtered(function: Callable[..., Any], *inputs: Node, **settings: int) -> Node:
    """Applies a filter to inputs that all have the same rows. It is slow to trace, so one trace serves any number."""
    types = tuple(TensorType((1, *x.shape[1:]), x.dtype, token_dim=0) for x in inputs)
    (result,) = _graph_of(function, types, **settings).sized(inputs[0].shape[0]).applied(*inputs)
    return result


@cache
def _graph_of(function: Callable[..., Any], types: tuple[TensorType, ...], **settings: int) -> Graph:
    blanks = [b.placeholder("", x.shape, x.dtype, token_dim=x.token_dim) for x in types]
    key = repr((Path(sampling.__file__).read_text(), function.__name__, types, settings))
    return saved.remembered(key, lambda: trace(partial(function, **settings), blanks))
