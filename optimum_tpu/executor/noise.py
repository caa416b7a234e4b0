"""Gives each draw its *turn*: the key of its noise, which only its seed and place decide, and whether EOS is held."""

from hashlib import blake2b

import numpy as np

from optimum_tpu.engine.limits import MAX_REPEATS
from optimum_tpu.engine.request import Request
from optimum_tpu.engine.step import Step

_KEY_BYTES = 8


def turns_of(step: Step, rows: int) -> np.ndarray:
    """Returns `[MAX_REPEATS, rows, 3]`: the two words of a draw's key, and whether it holds EOS back."""
    keys = []
    held_repeats = []
    for sequence, _, length, _ in step.draws:
        request = sequence.request
        generated = length - len(request.prompt)
        keys.append(_keys(request, generated, step.repeats))
        held_repeats.append(min(request.min_new_tokens - generated, MAX_REPEATS))
    count = len(step.draws)
    turns = np.zeros((MAX_REPEATS, rows, 3), np.int32)
    turns[: step.repeats, :count, :2] = np.frombuffer(b"".join(keys), np.int32).reshape(count, -1, 2).swapaxes(0, 1)
    turns[:, :count, 2] = np.arange(MAX_REPEATS)[:, None] < held_repeats
    return turns


def turns_at(request: Request, length: int, count: int) -> np.ndarray:
    """Returns `[count, 3]`: the turns of one sequence's next draws, once it has this length."""
    generated = length - len(request.prompt)
    keys = np.frombuffer(_keys(request, generated, count), np.int32).reshape(count, 2)
    holds_eos = generated + np.arange(count) < request.min_new_tokens
    return np.column_stack([keys, holds_eos])


def _keys(request: Request, generated: int, count: int) -> bytes:
    """Returns the keys of the noise for the `count` draws after `generated` tokens. A greedy draw uses none."""
    sampling = request.sampling
    if not sampling.temperature:
        return bytes(_KEY_BYTES * count)
    first_place = request.drawn_before + generated
    places = range(first_place, first_place + count)
    names = (b"%d %d %d" % (sampling.seed, sampling.choice, place) for place in places)
    return b"".join([blake2b(name, digest_size=_KEY_BYTES).digest() for name in names])
