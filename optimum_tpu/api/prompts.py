"""A padded batch of token ids and embeddings, and its rows as the engine takes them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimum_tpu.api.cache import CacheHandle
from optimum_tpu.api.calls import RowAdapters
from optimum_tpu.engine.request import Request
from optimum_tpu.errors import InvalidInputError


@dataclass(frozen=True)
class Prompts:
    ids: Tensor  # [batch, length], with zeros where an embedding is given
    mask: Tensor  # [batch, length], false at padding
    embeddings: dict[int, Tensor] = field(default_factory=dict)  # float32 `[batch, H]` for each column that has them
    adapters: RowAdapters = field(default_factory=lambda: [None])

    @classmethod
    def of(
        cls,
        input_ids: Any,
        inputs_embeds: Any,
        attention_mask: Tensor | None,
        cache: CacheHandle,
        adapters: RowAdapters,
    ) -> "Prompts":
        """Returns the cached tokens followed by the new ones. `attention_mask` must cover both."""
        ids = _new_ids(input_ids, inputs_embeds)
        cached_columns = cache.get_seq_length()
        embeddings = dict(cache.embeddings)
        if inputs_embeds is not None:
            columns = inputs_embeds.detach().to("cpu", torch.float32, copy=True).unbind(1)
            embeddings.update(enumerate(columns, cached_columns))
        mask = torch.ones_like(ids, dtype=torch.bool)
        if cache.ids is not None and cache.mask is not None:
            if len(cache.ids) != len(ids):
                raise InvalidInputError(f"the cache has {len(cache.ids)} sequences, and `input_ids` has {len(ids)}")
            ids = torch.cat([cache.ids, ids], dim=1)
            mask = torch.cat([cache.mask, mask], dim=1)
        if attention_mask is not None:
            if getattr(attention_mask, "shape", None) != ids.shape:
                raise InvalidInputError(
                    f"`attention_mask` must be {list(ids.shape)}: it covers the cached tokens and the new ones"
                )
            mask = attention_mask.cpu() != 0
        if len(ids) % len(adapters):
            raise InvalidInputError(f"`adapter_names` has {len(adapters)} names, and the batch {len(ids)} rows")
        return cls(ids, mask, embeddings, adapters)

    def tokens(self, row: int) -> list[int]:
        """Returns a row's token ids without its padding."""
        # In NumPy, which spends a tenth of PyTorch's time on each small operation. A decode loop does this each token.
        return self.ids.numpy()[row, self.mask.numpy()[row]].tolist()

    def request(self, row: int, **fields: Any) -> Request:
        """Returns the request for a row without its padding. Beams and samples follow the row that they came from."""
        adapter = self.adapters[row * len(self.adapters) // len(self.ids)]
        return Request(self.tokens(row), adapter=adapter, embeddings=self._embeddings(row), **fields)

    def _embeddings(self, row: int) -> dict[int, np.ndarray]:
        """Returns the embeddings that a row was given, by their positions in the unpadded row."""
        if not self.embeddings:
            return {}
        columns = np.flatnonzero(self.mask.numpy()[row]).tolist()
        return {
            position: self.embeddings[column][row].numpy()
            for position, column in enumerate(columns)
            if column in self.embeddings
        }

    def followed_by(self, ids: Tensor) -> "Prompts":
        """Returns the batch with more columns of tokens, none of which is padding."""
        mask = torch.nn.functional.pad(self.mask, (0, ids.shape[1]), value=True)
        return Prompts(torch.cat([self.ids, ids], dim=1), mask, self.embeddings, self.adapters)

    def store_in(self, cache: CacheHandle) -> None:
        cache.store(self.ids, self.mask, self.embeddings)


def _new_ids(input_ids: Any, inputs_embeds: Any) -> Tensor:
    """Checks the inputs of a pass, and returns their ids `[batch, length]`: zeros if they are embeddings."""
    if inputs_embeds is None:
        is_matrix = isinstance(input_ids, Tensor) and input_ids.ndim == 2
        if not is_matrix or input_ids.is_floating_point() or not input_ids.numel():
            raise InvalidInputError("`input_ids` must be an integer tensor [batch, length] with at least one token")
        return input_ids.to("cpu", copy=True)
    if input_ids is not None:
        raise InvalidInputError("give either `input_ids` or `inputs_embeds`, and not both")
    has_three_dims = isinstance(inputs_embeds, Tensor) and inputs_embeds.ndim == 3
    if not (has_three_dims and inputs_embeds.is_floating_point() and inputs_embeds.numel()):
        raise InvalidInputError("`inputs_embeds` must be a float tensor [batch, length, width] with at least one token")
    return torch.zeros(inputs_embeds.shape[:2], dtype=torch.long)
