"""Shows a quantized checkpoint as a plain one: each matrix is one tensor, under the name of its plain weight."""

from collections.abc import Collection

import torch
from torch import Tensor

from optimum_tpu.checkpoint.files import TensorFiles
from optimum_tpu.checkpoint.quantized.matrix import Matrix
from optimum_tpu.checkpoint.quantized.scheme import Scheme
from optimum_tpu.errors import CheckpointError


class QuantizedFiles:
    """Reads like `TensorFiles`, but gives each quantized matrix expanded to `dtype`. Without a scheme there is none."""

    def __init__(self, files: TensorFiles, scheme: Scheme | None, dtype: torch.dtype) -> None:
        self._files = files
        self._scheme = scheme
        self._dtype = dtype
        self._tensors_of = scheme.find(frozenset(files.names)) if scheme else {}
        self.names = list(dict.fromkeys([*files.names, *self._tensors_of]))
        self.matrices: dict[str, Matrix] = {}  # those that were fetched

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
