"""Gives each draw its *turn*: the key of its noise, which only its seed and place decide, and whether EOS is held."""

from hashlib import blake2b

import numpy as np

from optimum_tpu.engine.limits import MAX_REPEATS
from optimum_tpu.engine.request import Request, Sampling
from optimum_tpu.engine.step import Step

_KEY_BYTES = 8


def turns_of(step: Step, rows: int) -> np.ndarray:
    """Returns `[MAX_REPEATS, rows, 3]`: the two words of a draw's key, and whether it holds EOS back."""
    keys = []
    held_repeats = []
    for sequence, _, length, _ in step.draws:
        request = sequence.request
        generated = length - len(request.prompt)
        place = request.drawn_before + generated
        keys.append(_keys(request.sampling, range(place, place + step.repeats)))
        held_repeats.append(min(request.min_new_tokens - generated, MAX_REPEATS))
    count = len(step.draws)
    turns = np.zeros((MAX_REPEATS, rows, 3), np.int32)
    turns[: step.repeats, :count, :2] = np.frombuffer(b"".join(keys), np.int32).reshape(count, -1, 2).swapaxes(0, 1)
    turns[:, :count, 2] = np.arange(MAX_REPEATS)[:, None] < held_repeats
    return turns


def turns_at(request: Request, lengths: range) -> np.ndarray:
    """Returns `[len(lengths), 3]`: the turns of one sequence's draws, when it has each of these lengths."""
    generated = np.array(lengths) - len(request.prompt)
    first_place = request.drawn_before + lengths.start - len(request.prompt)
    keys = np.frombuffer(_keys(request.sampling, range(first_place, first_place + len(lengths))), np.int32)
    return np.column_stack([keys.reshape(-1, 2), generated < request.min_new_tokens])


def _keys(sampling: Sampling, places: range) -> bytes:
    """Returns the keys of the noise for these places among the generated tokens. A greedy draw uses none."""
    if not sampling.temperature:
        return bytes(_KEY_BYTES * len(places))
    names = (b"%d %d %d" % (sampling.seed, sampling.choice, place) for place in places)
    return b"".join([blake2b(name, digest_size=_KEY_BYTES).digest() for name in names])
