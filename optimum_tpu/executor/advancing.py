"""Lets a step with drafts repeat on the devices, each time from the first draft that was rejected.

How far a sequence gets is not known ahead. So the host uploads a table with an entry for every position that it can
reach in the launch, and the stage `advance` looks the next step up in it.
"""

import numpy as np
import torch

from optimum_tpu.engine.limits import MAX_REPEATS, Limits
from optimum_tpu.engine.request import NO_TOKEN
from optimum_tpu.engine.speculation.drafter import MAX_DRAFTS
from optimum_tpu.engine.step import Step
from optimum_tpu.executor.noise import turns_at
from optimum_tpu.executor.packing import packed_size, repacked, unpack
from optimum_tpu.executor.stage import Stage
from optimum_tpu.graph import build as b
from optimum_tpu.graph.batch import Batch
from optimum_tpu.graph.ir import Node
from optimum_tpu.graph.ops import Op

_ENTRY_SIZE = 4  # for the draw after a position: its draft, and then its turn, as the sampler takes it


def uploads_ahead(step: Step, bucket: int) -> dict[str, np.ndarray]:
    """Returns the table, and what to add to each token's position to find its entry there."""
    ahead = np.full((MAX_REPEATS * bucket, _ENTRY_SIZE), NO_TOKEN, np.int32)
    offsets = np.zeros(bucket, np.int32)
    for (sequence, start, stop, _), end in step.with_ends():
        first_token = end - (stop - start)
        first_entry = step.repeats * first_token
        entries = ahead[first_entry : step.repeats * end]
        if draft := step.drafts.get(sequence):
            entries[:-1, 0] = draft.tokens[: len(entries) - 1]
        entries[:, 1:] = turns_at(sequence.request, start + 1, len(entries))
        offsets[first_token:end] = first_entry - start
    return {"ahead": ahead, "ahead_offsets": offsets}


def advance_stage(limits: Limits, bucket: int, drawn: Node) -> Stage:
    """Builds the stage that turns a step and the tokens that it drew into the next step, and its sampler's inputs."""
    packed = b.placeholder("batch", (packed_size(limits, bucket),), torch.int32)
    ahead = b.placeholder("ahead", (MAX_REPEATS * bucket, _ENTRY_SIZE), torch.int32)
    offsets = b.placeholder("ahead_offsets", (bucket,), torch.int32)
    tokens, batches = unpack(packed, limits, bucket)
    batch = batches[0]
    drafts = b.reshape(b.narrow(ahead, 1, 0, 1), ahead.shape[:1])
    place = b.arange(bucket)
    chunk_start = b.take(batch.starts, 0, batch.owners)
    is_real = b.pointwise(Op.LT, place, b.take(batch.starts, 0, batch.count))

    drafts_due = b.take(drafts, 0, b.pointwise(Op.ADD, offsets, batch.positions))
    last_kept = _last_kept(batch, b.pointwise(Op.NE, _resized(drawn, bucket), drafts_due))
    gain = b.pointwise(Op.ADD, b.pointwise(Op.SUB, last_kept, chunk_start), 1)
    positions = b.where(is_real, b.pointwise(Op.ADD, batch.positions, gain), 0, torch.int32)

    entry = b.pointwise(Op.ADD, offsets, positions)
    depth = b.where(is_real, b.pointwise(Op.SUB, place, chunk_start), 0, torch.int32)
    drafts_before = _drafts_before(drafts, entry, depth)
    tokens = tokens._replace(
        ids=b.pointwise(Op.MAXIMUM, b.reshape(b.narrow(drafts_before, 1, 0, 1), (bucket,)), 0),
        is_pending=b.cast(b.pointwise(Op.EQ, place, chunk_start), torch.int32),
        pending_rows=last_kept,
    )
    batch = batch._replace(positions=positions, lengths=_lengths(batch, positions))

    rows = limits.rows_for_drafts(bucket)
    turn = _resized(b.narrow(b.take(ahead, 0, entry), 1, 1, _ENTRY_SIZE), rows)
    turns = b.expand(b.unsqueeze(turn, 0), (MAX_REPEATS, *turn.shape))
    next_step = repacked(tokens, [batch, *batches[1:]], is_real, limits)
    return Stage.of({"turns": turns, "drafts": _resized(drafts_before, rows)}, {packed: next_step})


def _last_kept(batch: Batch, differs: Node) -> Node:
    """Returns, for each token, the place of its chunk's first draw that differs from its draft, or of its last."""
    (bucket,) = differs.shape
    place = b.arange(bucket)
    chunk_stop = b.take(batch.starts, 0, b.pointwise(Op.ADD, batch.owners, 1))
    chunk_last = b.pointwise(Op.SUB, chunk_stop, 1)
    is_same_chunk = b.pointwise(Op.EQ, b.unsqueeze(batch.owners, 1), batch.owners)
    rejections = b.where(b.pointwise(Op.BITWISE_AND, is_same_chunk, differs), place, bucket, torch.int32)
    return b.pointwise(Op.MINIMUM, b.reshape(b.reduce(Op.AMIN, rejections, 1), (bucket,)), chunk_last)


def _drafts_before(drafts: Node, entry: Node, depth: Node) -> Node:
    """Returns `[T, MAX_DRAFTS]`: the `depth` drafts before each draw, the nearest first, and then NO_TOKEN."""
    distance = b.pointwise(Op.ADD, b.arange(MAX_DRAFTS), 1)
    earlier_entries = b.pointwise(Op.MAXIMUM, b.pointwise(Op.SUB, b.unsqueeze(entry, 1), distance), 0)
    is_in_chunk = b.pointwise(Op.LE, distance, b.unsqueeze(depth, 1))
    return b.where(is_in_chunk, b.take(drafts, 0, earlier_entries), NO_TOKEN, torch.int32)


def _lengths(batch: Batch, positions: Node) -> Node:
    """Returns each sequence's length once its tokens are at these positions. Padding keeps its 0."""
    (sequences,) = batch.lengths.shape
    last_places = b.pointwise(Op.SUB, b.narrow(batch.starts, 0, 1, sequences + 1), 1)
    lengths = b.pointwise(Op.ADD, b.take(positions, 0, last_places), 1)
    return b.where(b.pointwise(Op.GT, batch.lengths, 0), lengths, 0, torch.int32)


def _resized(x: Node, rows: int) -> Node:
    """Cuts or pads the first dimension, since tokens and draws have buckets of their own."""
    return b.pad(b.narrow(x, 0, 0, min(rows, x.shape[0])), 0, rows)
