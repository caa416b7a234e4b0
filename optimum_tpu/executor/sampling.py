"""The sampler, in PyTorch, as small functions that compile apart. A step runs only those that its rows need.

Scores start as `[rows, vocabulary / devices]`, with `ids` saying which tokens a device holds. `apply_temperature` turns
them into `[rows / devices, vocabulary]`, so that the searches which follow need no collective. Nothing sorts the
vocabulary: on a TPU that is slow to compile and to run.
"""

import math

import torch
from torch import Tensor

from optimum_tpu.graph.capture import markers
from optimum_tpu.graph.splits import VOCABULARY_BLOCK

NO_TOKEN = -1  # drawn for a row whose scores are NaN, or all -inf
_DEPTH = 104.0  # float32 has no probability left this far below the best score
_BITS = 30  # of a threshold, which leave an interval of 1e-7, the precision of a logit


def hash32(x: Tensor) -> Tensor:
    """Applies MurmurHash3's finaliser to int32."""
    for shift, factor in ((16, -2048144789), (13, -1028477387), (16, 1)):
        shifted = torch.bitwise_right_shift(x, torch.full((), shift, dtype=x.dtype))
        low_bits = 2 ** (32 - shift) - 1  # which make a logical shift of the arithmetic one
        x = (x ^ (shifted & low_bits)) * factor
    return x


def uniform(bits: Tensor) -> Tensor:
    """Turns random bits into numbers strictly between 0 and 1."""
    steps = 2**23
    return ((bits & (steps - 1)).float() + 0.5) / steps


def _pad(tokens: Tensor, size: int) -> Tensor:
    """Gives every bucket's tokens one shape, so that the next step's program does not depend on this one's rows."""
    return torch.cat([tokens, tokens.new_zeros(size - tokens.shape[0])])


def greedy(logits: Tensor, ids: Tensor, *, vocab_size: int, devices: int, size: int) -> tuple[Tensor, Tensor]:
    """Returns the best tokens `[size]`, and the logits in float32 with the padding ids ruled out."""
    logits = torch.where(ids < vocab_size, logits.float(), -math.inf)
    best = torch.stack([logits.amax(1), (logits.argmax(1).int() + ids[:1]).float()], 1)  # exact below 2**24
    scores, tokens = markers.all_gather(best[:, None], 1, devices).unbind(2)
    token = tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0].int()
    return _pad(torch.where(scores.amax(1).abs() < math.inf, token, NO_TOKEN), size), logits


def load_history(
    index: Tensor, seen_row: Tensor, bias_row: Tensor, seen: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Replaces one sequence's rows of seen and bias `[sequences, V]`.

    A token's count in `seen` is 1 if it is in the prompt, plus 2 for each time that it was generated.
    """
    return seen.index_put((index,), seen_row), bias.index_put((index,), bias_row)


def adjust(
    scores: Tensor, ids: Tensor, indices: Tensor, newest: Tensor, penalties: Tensor, bias: Tensor, seen: Tensor
) -> tuple[Tensor, Tensor]:
    """Counts each row's newest token, or NO_TOKEN, and applies penalties `[rows, 3]`. Returns scores and seen."""
    counts = seen.index_select(0, indices) + (ids == newest[:, None]).int() * 2
    repetition, frequency, presence = penalties.split(1, dim=1)
    scores = scores + bias.index_select(0, indices)
    scores = torch.where(counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
    generated = (counts // 2).float()
    column = (newest - ids[:1]).clamp(0, ids.shape[0] - 1)
    seen = seen.index_put((indices, column), counts.gather(1, column[:, None].long())[:, 0])
    return scores - frequency * generated - presence * (generated > 0), seen


def constrain(scores: Tensor, words: Tensor) -> Tensor:
    """Rules out each token whose bit is not set in words `[rows, V / 32]`."""
    bits = torch.bitwise_right_shift(words[:, :, None], torch.arange(32, dtype=torch.int32)) & 1
    return torch.where(bits.flatten(1) == 1, scores, -math.inf)


def apply_temperature(scores: Tensor, temperature: Tensor, *, devices: int) -> Tensor:
    """Gives each device whole rows, with 0 as the best score of each, and divides by temperature `[rows, 1]`."""
    scores = markers.all_to_all(scores, devices)
    return (scores - scores.amax(1, keepdim=True)) / temperature


def _keep_until(keys: Tensor, weights: Tensor | None, target: Tensor, bits: int) -> Tensor:
    """Marks the largest keys, all at most 0, whose weights reach `target`. Ties stay.

    Each pass over the keys finds `bits` more bits of the threshold, so 1 is a bisection.
    """
    threshold = torch.full_like(target, -_DEPTH)
    for found in range(bits, _BITS + bits, bits):
        for higher in [threshold + part * _DEPTH / 2**found for part in range(1, 2**bits)]:
            is_above = keys >= higher
            above = is_above.float() if weights is None else torch.where(is_above, weights, 0.0)
            threshold = torch.where(above.sum(1, keepdim=True) >= target, higher, threshold)
    return keys >= threshold


def top_k(scores: Tensor, k: Tensor, *, bits: int) -> Tensor:
    return torch.where((k == 0) | _keep_until(scores, None, k, bits), scores, -math.inf)


def top_p(scores: Tensor, p: Tensor, min_p: Tensor, *, bits: int) -> Tensor:
    weights = scores.exp()
    keep = (p >= 1) | _keep_until(scores, weights, (p * weights.sum(1, keepdim=True)).clamp(min=1.0), bits)
    return torch.where(keep & (weights >= min_p), scores, -math.inf)


def typical(scores: Tensor, p: Tensor, *, bits: int) -> Tensor:
    logprobs = scores.log_softmax(1)
    probabilities = logprobs.exp()
    entropy = -torch.where(probabilities > 0, probabilities * logprobs, 0.0).sum(1, keepdim=True)
    keep = _keep_until(-(logprobs + entropy).abs(), probabilities, p, bits)
    return torch.where((p >= 1) | keep, scores, -math.inf)


def draw(scores: Tensor, keys: Tensor, noise: Tensor, *, devices: int, size: int) -> Tensor:
    """Draws by the Gumbel-max trick, with noise hashed from keys `[rows, 2]` and the token.

    `noise` `[rows, 1]` is 0 for a greedy row, and otherwise 1.
    """
    bits = hash32(hash32(torch.arange(scores.shape[1], dtype=torch.int32) ^ keys[:, :1]) + keys[:, 1:])
    scores = scores - noise * (-uniform(bits).log()).log()
    tokens = torch.where(scores.amax(1) > -math.inf, scores.argmax(1).int(), NO_TOKEN)
    return _pad(markers.all_gather(tokens, 0, devices), size)


def logprobs(logits: Tensor, ids: Tensor, tokens: Tensor, *, devices: int, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's logprob of its token, `[rows]`; and its likeliest tokens' ids and logprobs, `[rows, top]`."""
    rows = logits.shape[0]
    top_logits, top_columns = _largest(logits, top)
    top_ids = (top_columns + ids[:1]).float()
    peak = top_logits[:, :1].clamp(min=-1e30)  # a device may hold padding alone
    log_sum = (logits - peak).exp().sum(1, keepdim=True).log() + peak
    chosen = torch.where(ids == tokens[:rows, None], logits, -math.inf).amax(1, keepdim=True)

    # One collective brings every device's findings, as `[rows, devices, ...]`.
    packed = torch.cat([log_sum, chosen, top_logits, top_ids], 1)
    log_sums, chosen, top_logits, top_ids = markers.all_gather(packed[:, None], 1, devices).split([1, 1, top, top], 2)
    peak = log_sums.amax(1)
    log_sum = (log_sums[:, :, 0] - peak).exp().sum(1, keepdim=True).log() + peak
    top_logits, places = top_logits.flatten(1).topk(top)
    return (chosen.amax(1) - log_sum)[:, 0], top_ids.flatten(1).gather(1, places).int(), top_logits - log_sum


def _largest(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns the values and the columns of each row's largest logits. They lie in the blocks with the best maxima."""
    blocks = logits.view(logits.shape[0], -1, VOCABULARY_BLOCK)
    starts = blocks.amax(2).topk(min(top, blocks.shape[1])).indices * VOCABULARY_BLOCK
    columns = (starts[:, :, None] + torch.arange(VOCABULARY_BLOCK)).flatten(1)
    values, places = logits.gather(1, columns).topk(top)
    return values, columns.gather(1, places)
