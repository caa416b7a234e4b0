"""Named tensors, wherever they are kept: in a checkpoint's files, or in memory."""

from collections.abc import Collection, Mapping
from typing import Protocol

from torch import Tensor

from optimum_tpu.errors import InvalidInputError
from optimum_tpu.graph.tensors import TensorType


class Tensors(Protocol):
    """Tensors by name. Each must be fetched before it is read or its type is asked for."""

    names: list[str]

    def __contains__(self, name: object) -> bool: ...

    def fetch(self, names: Collection[str]) -> None:
        """Makes these tensors ready to be read."""

    def read(self, name: str) -> Tensor: ...

    def type(self, name: str) -> TensorType: ...


class HeldTensors:
    """A state dict, on any device of PyTorch's. A tensor is copied to the host only when it is read."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise InvalidInputError(f"{name} is a {type(tensor).__name__}, and not a tensor")
            if tensor.is_meta or hasattr(tensor, "full_tensor"):
                raise InvalidInputError(f"{name} is offloaded or sharded: gather the whole tensor first")
        self._tensors = tensors
        self.names = list(tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def fetch(self, names: Collection[str]) -> None:
        pass

    def read(self, name: str) -> Tensor:
        return self._tensors[name].detach().cpu()

    def type(self, name: str) -> TensorType:
        return TensorType(tuple(self._tensors[name].shape), self._tensors[name].dtype)
