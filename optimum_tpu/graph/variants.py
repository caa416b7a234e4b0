"""The forms in which a model can be captured. The plain one takes token ids, and gives logits alone."""

from dataclasses import dataclass
from typing import Literal

# What a graph gives besides the logits: the last layer's hidden state, every layer's, or the embedding's own rows.
Taps = Literal["last", "all", "table"]


@dataclass(frozen=True)
class Variant:
    takes_embeddings: bool = False  # any token's embedding may be given in place of its id
    taps: Taps | None = None


PLAIN = Variant()
