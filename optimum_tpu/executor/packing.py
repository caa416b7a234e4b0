"""Packs a `Step` into one array, since the host pays for each upload, and says how a program takes it apart."""

from array import array
from functools import cache
from itertools import accumulate, chain, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from optimum_tpu.engine.limits import Limits
from optimum_tpu.engine.step import Step
from optimum_tpu.graph import build as b
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op


class Tokens(NamedTuple):
    """int32 arrays `[T]` for the step's tokens."""

    ids: Any
    is_pending: Any  # 1 for a token that the host has not read yet, and whose id is still on the devices
    pending_rows: Any  # where such a token lies in the last draw
    last_positions: Any  # in a step that repeats, the last position that the token's sequence may run
    adapters: Any  # the slot of the token's adapter, or 0


class _Field(NamedTuple):
    """A part of the packed array."""

    start: int
    stop: int
    shape: tuple[int, ...]


@cache
def _fields(limits: Limits, bucket: int) -> list[_Field]:
    sequences = min(bucket, limits.max_batch_size)
    batch = Batch.shapes(bucket, sequences, limits.pages_per_sequence)
    shapes = [(bucket,)] * len(Tokens._fields) + [*batch] + [batch.pages, batch.table] * (len(limits.tables) - 1)
    stops = accumulate(map(prod, shapes))
    return [_Field(stop - prod(shape), stop, shape) for stop, shape in zip(stops, shapes)]


def packed_size(limits: Limits, bucket: int) -> int:
    return _fields(limits, bucket)[-1].stop


def _cut(packed: np.ndarray | Node, field: _Field) -> np.ndarray | Node:
    start, stop, shape = field
    if isinstance(packed, Node):
        return b.reshape(b.narrow(packed, 0, start, stop), shape)
    return packed[start:stop].reshape(shape)


def unpack(packed: np.ndarray | Node, limits: Limits, bucket: int) -> tuple[Tokens, list[Batch]]:
    """Returns the fields of a packed step, with a batch for each table: views on the host, or nodes in a program."""
    fields = (_cut(packed, field) for field in _fields(limits, bucket))
    tokens = Tokens(*islice(fields, len(Tokens._fields)))
    first = Batch(*islice(fields, len(Batch._fields)))
    others = [first._replace(pages=next(fields), table=next(fields)) for _ in limits.tables[1:]]
    return tokens, [first, *others]


def pack(step: Step, limits: Limits, bucket: int, drawn_rows: list[int]) -> np.ndarray:
    """Returns the step, padded to `bucket` tokens. `drawn_rows` has the row of each batch index in the last draw."""
    packed = np.zeros(packed_size(limits, bucket), np.int32)
    tokens, batches = unpack(packed, limits, bucket)
    _fill_tokens(tokens, step, drawn_rows)
    sequences, starts, stops, _ = zip(*step.chunks)
    batch = batches[0]
    batch.fill(np.array(starts), np.array(stops))
    for of_table, rows in zip(batches, step.pages):
        _fill_table(of_table, rows, limits)
    count = len(sequences)
    if any(slots := [sequence.adapter_slot for sequence in sequences]):
        tokens.adapters[: step.tokens] = np.array(slots)[batch.owners[: step.tokens]]
    if step.repeats > 1 and not step.drafts:
        tokens.last_positions[:count] = [sequence.computed - 1 for sequence in sequences]
    if step.slots:
        batch.read_slots[:count] = step.slots.read
        batch.write_slots[:count] = step.slots.write
        batch.write_slots[count:] = _no_slot(limits)
    return packed


def _fill_table(batch: Batch, rows: list[array], limits: Limits) -> None:
    table = batch.table.reshape(-1).data  # a memoryview, which takes a row five times as fast as NumPy does
    for start, pages in zip(range(0, len(table), limits.pages_per_sequence), rows):
        table[start : start + len(pages)] = pages
    batch.look_up_pages(limits.page_size, limits.pages)


def _no_slot(limits: Limits) -> int:
    return limits.state_slots + 1  # past the slot of zeros


def _fill_tokens(tokens: Tokens, step: Step, drawn_rows: list[int]) -> None:
    ids = array("i")
    pending_places = []
    pending_rows = []
    for sequence, start, stop, _ in step.chunks:
        ids += sequence.tokens[start:stop]
        if sequence in step.drafts:
            ids.extend(step.drafts[sequence].from_offset(0))
        elif stop > len(sequence.tokens):
            pending_places.append(len(ids))
            pending_rows.append(drawn_rows[sequence.batch_index])
            ids.append(0)
    tokens.ids[: len(ids)] = ids
    tokens.is_pending[pending_places] = 1
    tokens.pending_rows[pending_places] = pending_rows


def repeated(tokens: Tokens, batches: list[Batch], limits: Limits) -> Node:
    """Returns, on the devices, the packed step that follows a decode step: each sequence runs the token that it drew.

    A sequence that has run its last position stays there, and writes nothing.
    """
    batch, *others = batches
    (bucket,) = batch.positions.shape
    (sequences,) = batch.lengths.shape
    goes_on = b.pointwise(Op.LT, batch.positions, tokens.last_positions)
    sequence_goes_on = b.narrow(goes_on, 0, 0, sequences)
    tokens = tokens._replace(is_pending=b.cast(goes_on, torch.int32), pending_rows=b.arange(bucket))
    batch = batch._replace(
        positions=b.pointwise(Op.ADD, batch.positions, goes_on),
        lengths=b.pointwise(Op.ADD, batch.lengths, sequence_goes_on),
        read_slots=b.where(sequence_goes_on, batch.write_slots, batch.read_slots, torch.int32),
        write_slots=b.where(sequence_goes_on, batch.write_slots, _no_slot(limits), torch.int32),
    )
    return repacked(tokens, [batch, *others], goes_on, limits)


def repacked(tokens: Tokens, batches: list[Batch], is_written: Node, limits: Limits) -> Node:
    """Packs a step on the devices, once the first batch has new positions. Their pages are looked up in each table."""
    batch, *others = batches
    row_starts = b.pointwise(Op.MUL, batch.owners, limits.pages_per_sequence)
    table_places = b.pointwise(Op.ADD, row_starts, b.pointwise(Op.FLOOR_DIVIDE, batch.positions, limits.page_size))

    def pages_and_table(batch: Batch) -> tuple[Node, Node]:
        table = b.reshape(batch.table, [prod(batch.table.shape)])
        return b.where(is_written, b.take(table, 0, table_places), limits.pages, torch.int32), table

    pages, table = pages_and_table(batch)
    batch = batch._replace(pages=pages, table=table)
    return b.cat([*tokens, *batch, *chain(*map(pages_and_table, others))], 0)
