"""The trials of the layers in which tokens meet."""

from dataclasses import replace
from math import nan

import numpy as np
import torch

from optimum_tpu.arithmetic import ceil_div
from optimum_tpu.engine.limits import Limits
from optimum_tpu.graph import build as b
from optimum_tpu.graph.batch import Batch, Spans
from optimum_tpu.graph.ir import Node, closed
from optimum_tpu.graph.latent import LatentAttention
from optimum_tpu.graph.mixing import Attention
from optimum_tpu.graph.passes.state import Arrays, StateOf, real_tokens
from optimum_tpu.graph.recurrent import Recurrence
from optimum_tpu.loading.kernel_trials.trial import Comparison, Document, Trial, relative_error, step_sizes

_DOCUMENT_TOKENS = 4400  # several blocks of keys, more than the common windows, and no whole number of pages
_SCORE_DEVIATION = 3.0  # which lets a few keys decide each result, so that one wrong key shows
_PREFIX_TOKENS = 1024  # in the step that leaves the states from which a recurrence's trial goes on


def attention(layer: Attention, limits: Limits, state_of: StateOf) -> Comparison:
    document = Document()
    page_size = limits.page_size
    length = min(limits.max_total_tokens, _DOCUMENT_TOKENS)
    inputs = _attention_inputs(layer, length, document)
    # The document lies in shuffled pages. Page 0, to which the rest of a table points, holds NaN.
    pages = 1 + document.random.permutation(ceil_div(length, page_size))

    def describe(spans: Spans, tokens: int) -> Batch:
        table = np.zeros((limits.max_batch_size, limits.pages_per_sequence), np.int32)
        for row, (_, stop) in zip(table, spans):
            used = ceil_div(stop, page_size)
            row[:used] = pages[:used]
        return Batch.of(spans, tokens, table, page_size, len(pages) + 1)

    whole = Batch(*map(document.given, describe([(0, length)], length)))

    def attend(layer: Attention, batch: Batch) -> Node:
        """Fills a cache with the whole document, and reads it for the tokens of `batch`."""
        (spec,) = state_of(layer).arrays
        empty = b.expand(b.scalar(nan, spec.dtype), (len(pages) + 1, page_size, *spec.shape))
        _, cache = _mix(replace(layer, reads=False), inputs, (empty,), whole)
        asking = {name: b.take(inputs[name], 0, batch.positions) for name in ("q", "indices") if name in inputs}
        result, _ = _mix(replace(layer, writes=False), inputs | asking, cache, batch)
        return result

    reference = attend(replace(layer, tuned=False), whole)
    expected = b.placeholder("expected", reference.shape, reference.dtype)

    def trial(tokens: int) -> Trial:
        sequences = min(tokens, limits.max_batch_size)
        shapes = Batch.shapes(tokens, sequences, limits.pages_per_sequence)
        batch = Batch(*(b.placeholder("", shape, torch.int32) for shape in shapes))
        steps = [describe(spans, tokens) for spans in _awkward_steps(tokens, sequences, length, document.random)]
        return _trial_of_steps(attend(layer, batch), expected, batch, steps)

    trials = [trial(tokens) for tokens in step_sizes(limits)]
    return Comparison(document.values, closed(reference), expected, trials, layer.dtype)


def _attention_inputs(layer: Attention, length: int, document: Document) -> dict[str, Node]:
    query_deviation = _SCORE_DEVIATION / (layer.scale * layer.key_size**0.5)
    inputs = {"q": document.normal((length, layer.heads, layer.key_size), layer.dtype, query_deviation)}
    if isinstance(layer, LatentAttention):
        inputs["k"] = document.normal((length, 1, layer.absorbed.key_size), layer.dtype)
        # The projections only pick numbers. Sums would be rounded differently in the two forms, and count as errors.
        identity = document.given(np.eye(layer.latent_size), layer.dtype)
        for name, size in (("key_up", layer.own_size), ("value_up", layer.value_size)):
            picks = [np.resize(document.random.permutation(layer.latent_size), size) for _ in range(layer.heads)]
            inputs[name] = b.take(identity, 0, document.given(np.array(picks)))
    else:
        inputs["k"] = document.normal((length, layer.kv_heads, layer.key_size), layer.dtype)
        inputs["v"] = document.normal((length, layer.kv_heads, layer.value_size), layer.dtype)
    if layer.sinks:
        inputs["sinks"] = document.given(document.random.normal(8, 2, layer.heads), torch.float32)
    if layer.alibi:
        inputs["slopes"] = document.given(np.geomspace(0.5, 2**-8, layer.heads), torch.float32)
    if layer.selected:
        inputs["indices"] = document.given(_selections(length, layer.selected, document.random))
    return inputs


def _selections(length: int, selected: int, random: np.random.Generator) -> np.ndarray:
    """Returns `[length, selected]`: for each token, some of the positions up to its own, and then -1."""
    indices = np.full((length, selected), -1)
    for position, row in enumerate(indices):
        chosen = random.permutation(position + 1)[:selected]
        row[: len(chosen)] = chosen
    return indices


def _mix(layer: Attention, inputs: dict[str, Node], cache: Arrays, batch: Batch) -> tuple[Node, Arrays]:
    ordered = [inputs[name] for name in layer.input_names]
    return b.mix_with_state(layer, ordered, inputs["q"].type.resized(2, layer.value_size), cache, batch)


def _trial_of_steps(result: Node, expected: Node, batch: Batch, steps: list[Batch]) -> Trial:
    """Compares each token's result with the expected one at its position. Padding may come out as anything."""
    is_real = b.reshape(real_tokens(batch), (result.shape[0], 1, 1))
    wanted = b.take(expected, 0, batch.positions)
    error = relative_error(b.where(is_real, result, wanted, result.dtype), wanted, expected)
    return Trial(error, [dict(zip(batch, map(torch.from_numpy, step))) for step in steps])


def _awkward_sizes(tokens: int, sequences: int) -> list[list[int]]:
    """Returns the chunks of a step of decodes, of one with a single prompt, and of one with both and some padding."""
    mixed = [1] * (sequences // 2) + [max(1, tokens // 3), max(1, tokens // 8)]
    if tokens >= 64:
        mixed.append(tokens // 32)  # a chunk too short for a latent's keys to be expanded
    return [[1] * sequences, [tokens], mixed[:sequences]]


def _awkward_steps(tokens: int, sequences: int, length: int, random: np.random.Generator) -> list[Spans]:
    """Puts those chunks at random places of a document, with one at its start and one at its end."""
    steps = []
    for sizes in _awkward_sizes(tokens, sequences):
        sizes = [min(size, length) for size in sizes]
        starts = [int(random.integers(length - size + 1)) for size in sizes]
        starts[-1] = 0
        starts[0] = length - sizes[0]
        steps.append([(start, start + size) for start, size in zip(starts, sizes)])
    return steps


def recurrence(layer: Recurrence, limits: Limits, state_of: StateOf) -> Comparison:
    """Returns the trials of a recurrent layer.

    A state cannot be taken up at any position. So a trial first runs prefixes of the document, and then goes on.
    """
    document = Document()
    length = _PREFIX_TOKENS + limits.token_buckets[-1]
    keys = (length, layer.key_heads, layer.key_size)
    rates = np.geomspace(1e-3, 1, layer.heads)[:, None]  # from heads that remember the whole document to forgetful ones
    inputs = {
        "q": document.normal(keys, torch.float32),
        "k": document.normal(keys, torch.float32, layer.key_size**-0.5),
        "v": document.normal((length, layer.heads, layer.value_size), torch.float32),
        "log_decay": document.given(-rates * document.random.random((length, 1, layer.decay_size)), torch.float32),
        "beta": document.given(document.random.random((length, layer.heads, 1)), torch.float32),
    }

    def describe(spans: Spans, tokens: int, sequences: int) -> Batch:
        """Gives sequence i slot i. The slot after those holds zeros."""
        batch = Batch.of(spans, tokens, np.zeros((sequences, 1), np.int32), page_size=length, pages=1)
        batch.write_slots[:] = sequences + 1
        for slot, (start, _) in enumerate(spans):
            batch.read_slots[slot] = slot if start else sequences
            batch.write_slots[slot] = slot
        return batch

    def run(layer: Recurrence, *batches: Batch) -> Node:
        """Runs steps on one pool, which starts with NaN in its slots, and returns the last step's result."""
        (spec,) = state_of(layer).arrays
        (sequences,) = batches[0].lengths.shape
        first_values = document.given(np.array([nan] * sequences + [0]).reshape(-1, 1, 1), spec.dtype)
        state: Arrays = (b.expand(first_values, (sequences + 1, *spec.shape)),)
        for batch in batches:
            tokens = {name: b.take(inputs[name], 0, batch.positions) for name in layer.input_names}
            result, state = b.mix_with_state(layer, list(tokens.values()), tokens["v"].type, state, batch)
        return result

    reference = run(replace(layer, tuned=False), Batch(*map(document.given, describe([(0, length)], length, 1))))
    expected = b.placeholder("expected", reference.shape, reference.dtype)

    def trial(tokens: int) -> Trial:
        sequences = min(tokens, limits.max_batch_size, _PREFIX_TOKENS)
        prefixes = np.sort(document.random.integers(_PREFIX_TOKENS // sequences, size=sequences) + 1)
        before = describe([(0, stop) for stop in prefixes], _PREFIX_TOKENS, sequences)
        batch = Batch(*(b.placeholder("", shape, torch.int32) for shape in Batch.shapes(tokens, sequences, 1)))
        result = run(layer, Batch(*map(document.given, before)), batch)
        steps = [
            describe([(start, start + size) for start, size in zip(prefixes, sizes)], tokens, sequences)
            for sizes in _awkward_sizes(tokens, sequences)
        ]
        return _trial_of_steps(result, expected, batch, steps)

    trials = [trial(tokens) for tokens in step_sizes(limits)]
    return Comparison(document.values, closed(reference), expected, trials, layer.dtype)
