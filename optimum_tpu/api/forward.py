"""The forward pass on padded batches, as requests to the engine."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimum_tpu.api.cache import CacheHandle
from optimum_tpu.api.lookahead import Lookahead
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError, UnsupportedError

_IGNORED_LABEL = -100


def whole_sequences(input_ids: Any, attention_mask: Tensor | None, cache: CacheHandle) -> tuple[Tensor, Tensor]:
    """Returns the cached tokens followed by the new ones, and a mask that is false at padding.

    Both are `[batch, length]`, as `attention_mask` must be. `input_ids` is `[batch, new tokens]`.
    """
    is_matrix = isinstance(input_ids, Tensor) and input_ids.ndim == 2
    if not is_matrix or input_ids.is_floating_point() or not input_ids.numel():
        raise InvalidInputError("`input_ids` must be an integer tensor [batch, length] with at least one token")
    ids = input_ids.to("cpu", copy=True)
    mask = torch.ones_like(ids, dtype=torch.bool)
    if cache.ids is not None and cache.mask is not None:
        if len(cache.ids) != len(ids):
            raise InvalidInputError(f"the cache has {len(cache.ids)} sequences, and `input_ids` has {len(ids)}")
        ids = torch.cat([cache.ids, ids], dim=1)
        mask = torch.cat([cache.mask, mask], dim=1)
    if attention_mask is None:
        return ids, mask
    if getattr(attention_mask, "shape", None) != ids.shape:
        raise InvalidInputError(
            f"`attention_mask` must be {list(ids.shape)}: it covers the cached tokens and the new ones"
        )
    return ids, attention_mask.cpu() != 0


def check_position_ids(position_ids: Tensor | None, mask: Tensor) -> None:
    """Refuses positions other than those that the engine uses. They belong to the last columns of `mask`."""
    if position_ids is not None and not _counts_tokens(position_ids, mask):
        raise UnsupportedError("`position_ids` must count each row's unmasked tokens from 0, or be left out")


def check_cache_position(cache_position: Tensor | None, mask: Tensor) -> None:
    """Refuses to put the new tokens anywhere but at the end of the cache."""
    if cache_position is not None and not _counts_tokens(cache_position, torch.ones_like(mask)):
        raise UnsupportedError("`cache_position` must count on from the cache's length, or be left out")


def _counts_tokens(positions: Tensor, mask: Tensor) -> bool:
    count = positions.shape[-1]
    is_wrong = positions.cpu() != _positions(mask)[:, -count:]
    return not (is_wrong & mask[:, -count:]).any()


def _positions(mask: Tensor) -> Tensor:
    """Returns each token's position in its unpadded row. Padding gets that of the token before it, or -1."""
    return mask.cumsum(dim=1) - 1


def last_logits(
    engine: Engine, ids: Tensor, mask: Tensor, count: int, fill_padding: bool, lookahead: Lookahead | None
) -> Tensor:
    """Returns the logits of the last `count` columns, as float32 `[batch, count, vocabulary]`.

    Padding gets zeros. With `fill_padding`, padding that follows a token gets that token's logits.
    """
    # In NumPy, which spends a tenth of PyTorch's time on each small operation. A decode loop is here for every token.
    is_real = mask.numpy()
    positions = is_real.cumsum(axis=1)[:, -count:] - 1
    is_wanted = positions >= 0 if fill_padding else is_real[:, -count:]
    logits = np.empty((len(ids), count, engine.limits.vocab_size), np.float32)
    logits[~is_wanted] = 0
    rows = []
    requests = []
    for row in np.flatnonzero(is_wanted.any(axis=1)).tolist():
        prompt = ids.numpy()[row, is_real[row]].tolist()
        if lookahead and count == 1 and (known := lookahead.next_logits(row, prompt)) is not None:
            logits[row] = known
            continue
        first_position = int(positions[row, is_wanted[row]][0])
        rows.append(row)
        requests.append(Request(prompt, max_new_tokens=0, logits=len(prompt) - first_position))

    for update in engine.stream(requests):
        row = rows[update.index]
        columns = np.flatnonzero(is_wanted[row])
        for column, offset in zip(columns, positions[row, columns] - positions[row, columns[0]]):
            logits[row, column] = update.logits[offset]
    return torch.from_numpy(logits)


def causal_loss(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """Returns the mean cross-entropy over the labels that are not -100.

    `logits` is `[batch, length, vocabulary]`, and the others are `[batch, length]`. Padding has no logits, so it
    predicts nothing and is not predicted.
    """
    if labels.shape != mask.shape:
        raise InvalidInputError("`labels` must have the shape of `input_ids`")
    is_predicted = mask[:, 1:] & mask[:, :-1]
    targets = labels.cpu()[:, 1:].masked_fill(~is_predicted, _IGNORED_LABEL)
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten().long())
