"""Packs a `Step` into one array, since the host pays for each upload, and says how a program takes it apart."""

from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.sequence import Sequence
from optimum_tpu.engine.step import Step
from optimum_tpu.graph.batch import Batch


class Tokens(NamedTuple):
    """int32 arrays `[T]` for the step's tokens."""

    ids: Any
    is_pending: Any  # 1 for a token that the host has not read yet, and whose id is still on the devices
    pending_rows: Any  # where such a token lies in the last draw


class Field(NamedTuple):
    """A part of the packed array."""

    start: int
    stop: int
    shape: tuple[int, ...]


@cache
def _fields(limits: Limits, bucket: int) -> list[Field]:
    sequences = min(bucket, limits.max_batch_size)
    shapes = [(bucket,)] * len(Tokens._fields) + list(Batch.shapes(bucket, sequences, limits.pages_per_sequence))
    stops = accumulate(map(prod, shapes))
    return [Field(stop - prod(shape), stop, shape) for stop, shape in zip(stops, shapes)]


def packed_size(limits: Limits, bucket: int) -> int:
    return _fields(limits, bucket)[-1].stop


def _view(packed: np.ndarray, field: Field) -> np.ndarray:
    start, stop, shape = field
    return packed[start:stop].reshape(shape) if len(shape) > 1 else packed[start:stop]


def unpack(packed: Any, limits: Limits, bucket: int, cut: Callable[[Any, Field], Any] = _view) -> tuple[Tokens, Batch]:
    """Returns the fields of a packed step, each as `cut` takes it out: by default as a view."""
    fields = [cut(packed, field) for field in _fields(limits, bucket)]
    count = len(Tokens._fields)
    return Tokens(*fields[:count]), Batch(*fields[count:])


def pack(step: Step, limits: Limits, bucket: int, drawn_rows: Mapping[Sequence, int]) -> np.ndarray:
    """Returns the step, padded to `bucket` tokens. `drawn_rows` has each sequence's row in the last draw."""
    packed = np.zeros(packed_size(limits, bucket), np.int32)
    tokens, batch = unpack(packed, limits, bucket)
    _fill_tokens(tokens, step, drawn_rows)
    for index, pages in enumerate(step.pages):
        batch.table[index, : len(pages)] = pages
    starts = np.array([chunk.start for chunk in step.chunks])
    stops = np.array([chunk.stop for chunk in step.chunks])
    batch.fill(starts, stops, limits.page_size, limits.pages)
    if step.slots:
        count = len(step.chunks)
        batch.read_slots[:count] = step.slots.read
        batch.write_slots[:count] = step.slots.write
        batch.write_slots[count:] = limits.state_slots + 1  # past the slot of zeros
    return packed


def _fill_tokens(tokens: Tokens, step: Step, drawn_rows: Mapping[Sequence, int]) -> None:
    ids: list[int] = []
    for sequence, start, stop, _ in step.chunks:
        ids += sequence.tokens[start:stop]
        if stop > len(sequence.tokens):
            tokens.is_pending[len(ids)] = 1
            tokens.pending_rows[len(ids)] = drawn_rows[sequence]
            ids.append(0)
    tokens.ids[: len(ids)] = ids
