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
    """Returns whether `positions` are those that the last columns of `mask` have in the unpadded rows."""
    count = positions.shape[-1]
    expected = mask.cumsum(dim=1)[:, -count:] - 1
    is_wrong = positions.cpu() != expected
    return not (is_wrong & mask[:, -count:]).any()


class Outputs(NamedTuple):
    """The results of a forward pass, in float32, with zeros at padding."""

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
    """Returns the logits of the last `logit_columns`, and the hidden states of the last `hidden_columns`.

    With `fill_padding`, padding that follows a token gets that token's logits. Without `every_layer`, only the last
    layer's states are returned.
    """
    for_logits = _Columns(prompts.mask.numpy(), logit_columns, fill_padding)
    for_states = _Columns(prompts.mask.numpy(), hidden_columns, fill_padding=False)
    logits = np.empty((len(prompts.ids), logit_columns, engine.limits.vocab_size), np.float32)
    logits[~for_logits.is_wanted] = 0
    is_row_wanted = for_logits.is_wanted.any(axis=1) | for_states.is_wanted.any(axis=1)
    rows = []
    requests = []
    for row in np.flatnonzero(is_row_wanted).tolist():
        known = lookahead.next_logits(row, prompts.tokens(row)) if lookahead and logit_columns == 1 else None
        if known is not None:
            logits[row] = known
            continue
        logit_count = len(for_logits.positions(row))
        state_positions = for_states.positions(row)
        hidden_states = HiddenStates(state_positions, every_layer) if state_positions else None
        rows.append(row)
        requests.append(prompts.request(row, max_new_tokens=0, logits=logit_count, hidden_states=hidden_states))

    layers: list[np.ndarray] = []
    for update in engine.stream(requests):
        row = rows[update.index]
        for column, offset in for_logits.offsets(row):
            logits[row, column] = update.logits[offset]
        if row_layers := update.hidden_states:
            if not layers:  # their number and widths come with the first row
                layers = [np.zeros(for_states.is_wanted.shape + layer.shape[1:], np.float32) for layer in row_layers]
            for layer, row_layer in zip(layers, row_layers):
                layer[row, for_states.is_wanted[row]] = row_layer
    return Outputs(torch.from_numpy(logits), [torch.from_numpy(layer) for layer in layers])


class _Columns:
    """The last `count` columns of a padded batch, and the positions that they have in its unpadded rows."""

    def __init__(self, is_real: np.ndarray, count: int, fill_padding: bool) -> None:
        first = is_real.shape[1] - count
        if count:
            self._positions = is_real.cumsum(axis=1)[:, first:] - 1
        else:  # a decode loop wants no hidden states, and should not sum the whole mask for them at each token
            self._positions = np.empty((len(is_real), 0), int)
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
