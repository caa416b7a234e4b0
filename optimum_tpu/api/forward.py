"""The forward pass on padded batches, as requests to the engine."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from optimum_tpu.api.lookahead import Lookahead
from optimum_tpu.api.prompts import Prompts
from optimum_tpu.engine.engine import Engine
from optimum_tpu.engine.hidden import HiddenStates
from optimum_tpu.errors import InvalidInputError, UnsupportedError

_IGNORED_LABEL = -100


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


class Outputs(NamedTuple):
    """In float32, with zeros at padding."""

    logits: Tensor  # [batch, columns, vocabulary]
    hidden_states: list[Tensor]  # [batch, columns, H] of each layer


def run(
    engine: Engine,
    prompts: Prompts,
    logit_columns: int,
    hidden_columns: int = 0,
    every_layer: bool = True,
    fill_padding: bool = False,
    lookahead: Lookahead | None = None,
) -> Outputs:
    """Returns the logits and the hidden states of so many of the last columns.

    With `fill_padding`, padding that follows a token gets that token's logits.
    """
    scored = _Columns(prompts.mask.numpy(), logit_columns, fill_padding)
    tapped = _Columns(prompts.mask.numpy(), hidden_columns, fill_padding=False)
    logits = np.empty((len(prompts.ids), logit_columns, engine.limits.vocab_size), np.float32)
    logits[~scored.is_wanted] = 0
    rows = []
    requests = []
    for row in np.flatnonzero(scored.is_wanted.any(axis=1) | tapped.is_wanted.any(axis=1)).tolist():
        known = lookahead.next_logits(row, prompts.tokens(row)) if lookahead and logit_columns == 1 else None
        if known is not None:
            logits[row] = known
            continue
        hidden_states = HiddenStates(positions, every_layer) if (positions := tapped.positions(row)) else None
        rows.append(row)
        requests.append(
            prompts.request(row, max_new_tokens=0, logits=len(scored.positions(row)), hidden_states=hidden_states)
        )

    hidden: list[np.ndarray] = []
    for update in engine.stream(requests):
        row = rows[update.index]
        for column, offset in scored.offsets(row):
            logits[row, column] = update.logits[offset]
        if states := update.hidden_states:
            hidden = hidden or [np.zeros((*tapped.is_wanted.shape, *x.shape[1:]), np.float32) for x in states]
            for layer, own in zip(hidden, states):
                layer[row, tapped.is_wanted[row]] = own
    return Outputs(torch.from_numpy(logits), list(map(torch.from_numpy, hidden)))


class _Columns:
    """The last `count` columns of a padded batch, and the positions that they have in its unpadded rows."""

    def __init__(self, is_real: np.ndarray, count: int, fill_padding: bool) -> None:
        first = is_real.shape[1] - count
        self._positions = is_real.cumsum(axis=1)[:, first:] - 1
        self.is_wanted = self._positions >= 0 if fill_padding else is_real[:, first:]

    def positions(self, row: int) -> range:
        """Returns the positions of the wanted columns, which reach to the row's end."""
        wanted = self._positions[row, self.is_wanted[row]]
        return range(int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else range(0)

    def offsets(self, row: int) -> Iterator[tuple[int, int]]:
        """Yields each wanted column, with its index among `positions`."""
        columns = np.flatnonzero(self.is_wanted[row])
        return zip(columns, self._positions[row, columns] - self.positions(row).start)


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
