"""The cache object of hand-written decode loops and of transformers' own."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from optimum_tpu.errors import UnsupportedError


class CacheHandle:
    """Remembers only which tokens were run. Their keys and values stay in the engine's prefix cache.

    So a handle pins no page, and can be copied, reordered or dropped freely. Pages that were reused are recomputed.
    The methods are those of transformers' `Cache`.
    """

    is_compileable = False
    is_croppable = True

    def __init__(self) -> None:
        self.ids: Tensor | None = None  # [batch, length], padding included
        self.mask: Tensor | None = None  # [batch, length], false at padding
        self.embeddings: dict[int, Tensor] = {}  # `[batch, H]` for each column that was given so

    def store(self, ids: Tensor, mask: Tensor, embeddings: dict[int, Tensor]) -> None:
        """Records these as all the tokens that were run."""
        self.ids = ids
        self.mask = mask
        self.embeddings = embeddings

    def reset(self) -> None:
        self.ids = None
        self.mask = None
        self.embeddings = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0 if self.ids is None else self.ids.shape[1]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._select(beam_idx, slice(None))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(indices, slice(None))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.ids is not None:
            self.batch_select_indices(torch.arange(len(self.ids)).repeat_interleave(repeats))

    def crop(self, length: int) -> None:
        """Keeps this many tokens, or drops that many if it is negative. As in transformers, 0 changes nothing."""
        self._select(slice(None), slice(length or None))

    def activate_past_recording(self, **_: object) -> None:
        """Does nothing. transformers asks for this before it crops, and a handle forgets no token anyway."""

    def _select(self, rows: Tensor | slice, columns: slice) -> None:
        if self.ids is not None and self.mask is not None:
            ids = self.ids[rows, columns]
            embeddings = {column: x[rows] for column, x in self.embeddings.items() if column < ids.shape[1]}
            self.store(ids, self.mask[rows, columns], embeddings)


def as_handle(cache: Any) -> CacheHandle:
    """Returns the handle for what a caller passed as the cache, which may be None.

    An empty `DynamicCache` or `StaticCache` is turned into a handle in place. Its owner expects that very object to
    grow, and may go on to measure, copy, crop or reset it.
    """
    if cache is None:
        return CacheHandle()
    if isinstance(cache, CacheHandle):
        return cache
    # A subclass, or a quantized cache, has rules of its own that would change the tokens.
    if type(cache) not in (DynamicCache, StaticCache) or cache.get_seq_length():
        raise UnsupportedError(
            f"this `{type(cache).__name__}` cannot hold this model's keys and values: "
            "pass no cache, an empty `DynamicCache` or `StaticCache`, or the one that the model returned"
        )
    vars(cache).clear()
    cache.__class__ = CacheHandle
    cache.reset()
    return cache
