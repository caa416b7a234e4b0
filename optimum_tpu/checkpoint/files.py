"""Reads tensors by the names that they were saved under. Files are mapped, never read whole."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import CheckpointError

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")


def locate(repository: Repository, candidates: Collection[str] = MODEL_FILES) -> str | dict[str, str]:
    """The one weight file, or the file of each tensor as an index lists them."""
    names = [name for candidate in candidates for name in (candidate, f"{candidate}.index.json")]
    if not repository.is_online:  # whichever form is cached will do
        names = [name for name in names if repository.on_disk(name)] or names
    for name in names:
        if name in candidates:
            if repository.size(name) is not None:
                return name
        elif (index := repository.json(name)) is not None:
            if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
                raise CheckpointError(f"{name} of {repository.model_id} has no weight_map")
            return index["weight_map"]
    raise CheckpointError(
        f"{repository.model_id} has no weights: neither {' nor '.join(candidates)}, nor an index of them"
    )


class TensorFiles:
    def __init__(self, repository: Repository, candidates: Collection[str] = MODEL_FILES) -> None:
        self._repository = repository
        self._paths: dict[str, Path] = {}
        self._unpickled = lru_cache(2)(_unpickle)
        found = locate(repository, candidates)
        self._file_of = dict.fromkeys(self._open([found]), found) if isinstance(found, str) else found
        self.names = list(self._file_of)

    def fetch(self, names: Collection[str]) -> None:
        """Downloads just the files that hold these tensors, and checks that they are whole."""
        files = sorted({self._file_of[name] for name in names} - self._paths.keys())
        held = set(self._open(files))
        for name in names:
            if self._file_of[name] in files and name not in held:
                raise CheckpointError(f"the tensor {name} is missing from {self._paths[self._file_of[name]]}")

    def read(self, name: str) -> Tensor:
        path = self._paths[self._file_of[name]]
        if path.suffix != ".safetensors":
            return self._unpickled(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def _open(self, files: list[str]) -> list[str]:
        self._paths.update(zip(files, self._repository.fetch(files)))
        names: list[str] = []
        for path in (self._paths[name] for name in files):
            try:
                names += safe_open(path, "pt").keys() if path.suffix == ".safetensors" else self._unpickled(path)
            except Exception as error:
                cause = str(error).strip().partition("\n")[0][:200]
                raise CheckpointError(
                    f"{path} is truncated or damaged ({cause}): delete it and fetch it again"
                ) from error
        return names


def _unpickle(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"  # the format before PyTorch 1.6 cannot be mapped
    return torch.load(path, "cpu", weights_only=True, mmap=zipped)
