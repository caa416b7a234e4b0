"""The sampler, in PyTorch, as small functions that the stages put together.

Scores start as `[rows, vocabulary / devices]`, with `ids` saying which tokens a device holds. `apply_temperature` turns
them into `[rows / devices, vocabulary]`, so that the searches which follow need no collective. Nothing sorts the
vocabulary: on a TPU that is slow to compile and to run.
"""

import math

import torch
from torch import Tensor

from optimum_tpu.engine.request import NO_TOKEN
from optimum_tpu.graph.capture import markers
from optimum_tpu.graph.splits import VOCABULARY_BLOCK

SHORTLIST = 64  # the largest top-k that needs no search. Model cards ask for 20, 40, 50 or 64.
# A token's entry in a sequence's history is a sum of these.
IN_PROMPT = 1
IS_EOS = 2
GENERATED = 4  # for each time
_SMALL_BLOCK = 8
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


def widen(logits: Tensor, ids: Tensor, *, vocab_size: int) -> Tensor:
    """Returns the logits in float32, with the padding ids ruled out."""
    return torch.where(ids < vocab_size, logits.float(), -math.inf)


def _best_block(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's best score `[rows, 1]`, and the columns of the first block that holds it.

    A maximum is much quicker to find than its place, so the place is looked for in that block alone.
    """
    maxima = scores.view(scores.shape[0], -1, VOCABULARY_BLOCK).amax(2)
    columns = maxima.argmax(1, keepdim=True) * VOCABULARY_BLOCK + torch.arange(VOCABULARY_BLOCK)
    return maxima.amax(1, keepdim=True), columns


def greedy(scores: Tensor, ids: Tensor, *, devices: int) -> Tensor:
    peak, columns = _best_block(scores)
    column = columns[:, :1] + scores.gather(1, columns).argmax(1, keepdim=True)
    best = torch.cat([peak, (column.int() + ids[:1]).float()], 1)  # exact below 2**24
    scores, tokens = markers.all_gather(best[:, None], 1, devices).unbind(2)
    token = tokens.gather(1, scores.argmax(1, keepdim=True))[:, 0].int()
    return torch.where(scores.amax(1).abs() < math.inf, token, NO_TOKEN)


def adjust(scores: Tensor, history: Tensor, bias: Tensor, holds_eos: Tensor, *penalties: Tensor) -> Tensor:
    """Applies each row's bias and its three penalties `[rows, 1]`, and rules out EOS where `holds_eos` is 1."""
    repetition, frequency, presence = penalties
    scores = torch.where((history & (holds_eos * IS_EOS)) > 0, -math.inf, scores + bias)
    was_seen = (history & ~IS_EOS) > 0
    scores = torch.where(was_seen, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
    generated = (history // GENERATED).float()
    return scores - frequency * generated - presence * (generated > 0)


def record(history: Tensor, keeps: Tensor, tokens: Tensor, entries: Tensor, ids: Tensor) -> Tensor:
    """Sets these tokens' entries in a history `[1, V]`, which is first emptied unless `keeps` is 1."""
    width = ids.shape[0]
    columns = tokens - ids[:1]
    columns = torch.where((columns >= 0) & (columns < width), columns, width)  # the rest go to a spare column
    with_spare = torch.cat([history[0] * keeps, keeps])
    return with_spare.index_put((columns,), entries)[None, :width]


def count(histories: Tensor, indices: Tensor, tokens: Tensor, ids: Tensor) -> Tensor:
    """Adds each row's token to the history at its index. The last history must stay empty."""
    columns = (tokens - ids[:1]).clamp(0, ids.shape[0] - 1)
    counts = (columns + ids[:1] == tokens) & (indices < histories.shape[0] - 1)
    entries = histories.flatten().index_select(0, indices * histories.shape[1] + columns)
    return histories.index_put((indices, columns), entries + counts.int() * GENERATED)


def with_drafts(history: Tensor, drafts: Tensor, ids: Tensor) -> Tensor:
    """Adds drafts `[rows, D]` to each row's history, as if they had been generated."""
    for draft in drafts.split(1, 1):
        history = history + (ids == draft).int() * GENERATED
    return history


def count_accepted(histories: Tensor, indices: Tensor, tokens: Tensor, drafts: Tensor, ids: Tensor) -> Tensor:
    """As `count`, for the rows whose drafts `[rows, D]`, the nearest first, were all drawn in the rows before.

    Rows that share an entry all write its whole sum, so their order does not matter.
    """
    rows, depth = drafts.shape
    earlier_rows = (torch.arange(rows)[:, None] - 1 - torch.arange(depth)).clamp(min=0)
    drawn_before = tokens.index_select(0, earlier_rows.flatten()).view(rows, depth)
    is_accepted = ((drafts != NO_TOKEN) & (drafts != drawn_before)).int().sum(1) == 0
    columns = (tokens - ids[:1]).clamp(0, ids.shape[0] - 1)
    counts = is_accepted & (columns + ids[:1] == tokens) & (indices < histories.shape[0] - 1)
    places = indices * histories.shape[1] + columns
    sums = ((places[:, None] == places) & counts).int().sum(1).int()
    entries = histories.flatten().index_select(0, places)
    return histories.index_put((indices, columns), entries + sums * GENERATED)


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


def shortlist(scores: Tensor, k: Tensor, p: Tensor, min_p: Tensor) -> Tensor:
    """Does what `top_k` and then `top_p` do, for k up to `SHORTLIST`. A row whose k is 0 must have a p of 1.

    Both thresholds are among the best scores. They then apply to the whole row, since any number of tokens may tie.
    """
    best, _ = _largest(scores, SHORTLIST)
    last = (k - 1).clamp(min=0)
    weights = scores.exp()
    total = torch.where(scores >= best.gather(1, last.long()), weights, 0.0).sum(1, keepdim=True)
    falls_short = (p >= 1) | (best.exp().cumsum(1) < (p * total).clamp(min=1.0))
    threshold = best.gather(1, torch.minimum(falls_short.float().sum(1, keepdim=True), last).long())
    return torch.where(((k == 0) | (scores >= threshold)) & (weights >= min_p), scores, -math.inf)


def typical(scores: Tensor, p: Tensor, *, bits: int) -> Tensor:
    logprobs = scores.log_softmax(1)
    probabilities = logprobs.exp()
    entropy = -torch.where(probabilities > 0, probabilities * logprobs, 0.0).sum(1, keepdim=True)
    keep = _keep_until(-(logprobs + entropy).abs(), probabilities, p, bits)
    return torch.where((p >= 1) | keep, scores, -math.inf)


def draw(scores: Tensor, keys: Tensor, noise: Tensor, *, devices: int) -> Tensor:
    """Draws by the Gumbel-max trick, with noise hashed from keys `[rows, 2]` and the token.

    `noise` `[rows, 1]` is 0 for a greedy row, and otherwise 1.
    """

    def with_noise(scores: Tensor, columns: Tensor) -> Tensor:
        bits = hash32(hash32(columns.int() ^ keys[:, :1]) + keys[:, 1:])
        return scores - noise * (-uniform(bits).log()).log()

    peak, columns = _best_block(with_noise(scores, torch.arange(scores.shape[1])))
    tokens = columns[:, 0] + with_noise(scores.gather(1, columns), columns).argmax(1)
    tokens = torch.where(peak[:, 0] > -math.inf, tokens.int(), NO_TOKEN)
    return markers.all_gather(tokens, 0, devices)


def logprobs(logits: Tensor, ids: Tensor, tokens: Tensor, *, devices: int, top: int) -> Tensor:
    """Returns `[rows, 1 + 2 * top]`: a row's logprob of its token, its likeliest tokens' ids, and their logprobs."""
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
    return torch.cat([chosen.amax(1) - log_sum, top_ids.flatten(1).gather(1, places), top_logits - log_sum], 1)


def _largest(scores: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Returns the values and the columns of each row's largest scores.

    They lie in the blocks with the best maxima, and there in the best of the smaller blocks. So only short lists are
    sorted.
    """
    columns = None
    for size in (VOCABULARY_BLOCK, _SMALL_BLOCK, 1):
        if size > 1 and scores.shape[1] <= top * size:  # every block would be kept
            continue
        blocks = scores.view(scores.shape[0], -1, size).amax(2).topk(top).indices
        places = (blocks[:, :, None] * size + torch.arange(size)).flatten(1)
        scores = scores.gather(1, places)
        columns = places if columns is None else columns.gather(1, places)
    assert columns is not None
    return scores, columns
