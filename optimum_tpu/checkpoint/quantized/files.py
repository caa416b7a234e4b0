"""Shows a quantized checkpoint as a plain one: each matrix is one tensor, under the name of its plain weight."""

from collections.abc import Collection

import torch
from torch import Tensor

from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.quantized.scheme import Scheme
from optimum_tpu.checkpoint.tensors import Tensors
from optimum_tpu.errors import CheckpointError
from optimum_tpu.graph.tensors import TensorType


class QuantizedFiles:
    """Reads like `Tensors`, but gives each quantized matrix expanded to `dtype`. Without a scheme there is none."""

    def __init__(self, files: Tensors, scheme: Scheme | None, dtype: torch.dtype) -> None:
        self._files = files
        self._scheme = scheme
        self._dtype = dtype
        self._tensors_of = scheme.find(frozenset(files.names)) if scheme else {}
        self.names = list(dict.fromkeys([*files.names, *self._tensors_of]))
        self.matrices: dict[str, Matrix] = {}  # those that were fetched

    @property
    def part_names(self) -> set[str]:
        """The saved tensors that quantized matrices are made of."""
        return {part for name, parts in self._tensors_of.items() for part in parts if part != name}

    def type(self, name: str) -> TensorType:
        """Returns the type of a tensor that is not quantized."""
        return self._files.type(name)

    def fetch(self, names: Collection[str]) -> None:
        """Downloads the files that hold these tensors, and checks those that are quantized."""
        self._files.fetch([tensor for name in names for tensor in self._tensors_of.get(name, [name])])
        if self._scheme is None:
            return
        for name in names:
            if name in self._tensors_of and (matrix := self._scheme.open(name, self._files)):
                self.matrices[name] = matrix
            elif (dtype := self._files.type(name).dtype).itemsize == 1 and dtype != torch.bool:
                raise CheckpointError(f"the checkpoint's {name} is {dtype}, but has no scales")

    def read(self, name: str) -> Tensor:
        return self.matrices[name].expanded(self._dtype) if name in self.matrices else self._files.read(name)
