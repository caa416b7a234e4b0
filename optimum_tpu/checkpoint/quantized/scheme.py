"""What the reader of a file format implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.graph.formats import Format


@dataclass(frozen=True)
class Layer:
    """A linear layer or an expert, as the checkpoint has it. Routers and embeddings are not asked about."""

    name: str  # of its weight, without any `.weight`: `model.layers.0.block_sparse_moe.experts.3.w1`
    shape: tuple[int, ...]  # `[outputs, inputs]`, or `[experts, outputs, inputs]` where they are saved as one stack
    dtype: torch.dtype  # that the config states for plain weights
    is_head: bool = False

    @property
    def inputs(self) -> int:
        return self.shape[-1]


class Scheme(ABC):
    """The way in which one checkpoint is quantized."""

    @abstractmethod
    def __init__(self, settings: dict[str, Any]) -> None:
        """Takes the config's `quantization_config`. Raises `UnsupportedError` for a variant that it cannot read."""

    @abstractmethod
    def predict(self, layer: Layer) -> Format | None:
        """Returns the format that the config gives this layer, or None if it leaves it plain.

        This sizes the model before the download. Where the files differ, they hold.
        """

    @abstractmethod
    def find(self, names: Set[str]) -> dict[str, list[str]]:
        """Maps the name that each quantized matrix would have as a plain weight to its tensors, all among `names`.

        Nothing has been downloaded yet. A matrix that lacks a tensor is listed too, so that `open` can name it.
        """

    @abstractmethod
    def open(self, name: str, files: Tensors) -> Matrix | None:
        """Checks the tensors of a matrix that `find` listed. Returns None if `name` proves to be a plain tensor.

        It is called for every matrix before any is placed, so it leaves all large reads to the matrix's parts.
        """


def is_listed(layer: str, patterns: tuple[str, ...]) -> bool:
    """Tells whether a `modules_to_not_convert` has this layer: as its name's end, or a pattern for leading parts."""
    return bool(patterns) and (layer.endswith(patterns) or bool(_any_of(patterns).match(layer)))


@lru_cache(maxsize=4)  # hundreds of patterns may meet tens of thousands of experts
def _any_of(patterns: tuple[str, ...]) -> re.Pattern:
    try:
        return re.compile(rf"({'|'.join(patterns)})(\.|$|(?<=\.))")
    except re.error:  # some are globs, which may begin with a star
        return _any_of(tuple(re.escape(pattern).replace(r"\*", ".*") for pattern in patterns))
