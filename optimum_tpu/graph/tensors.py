"""The shape and number format of a value in the graph."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class TensorType:
    shape: tuple[int, ...]  # for a step of one token
    dtype: torch.dtype
    token_dim: int | None = None  # the dimension that grows in proportion to the step's tokens

    def __str__(self) -> str:
        sizes = (f"{size}T" if dim == self.token_dim else str(size) for dim, size in enumerate(self.shape))
        return f"{dtype_name(self.dtype)}[{', '.join(sizes)}]"

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        """Returns the shape in a step of this many tokens."""
        return tuple(size * tokens if dim == self.token_dim else size for dim, size in enumerate(self.shape))

    def resized(self, dim: int, size: int) -> "TensorType":
        shape = list(self.shape)
        shape[dim] = size
        return TensorType(tuple(shape), self.dtype, self.token_dim)

    def to(self, dtype: torch.dtype) -> "TensorType":
        return TensorType(self.shape, dtype, self.token_dim)

    def is_shaped_like(self, other: "TensorType") -> bool:
        return self.shape == other.shape and self.token_dim == other.token_dim


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
