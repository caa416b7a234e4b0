"""Reads tensors by the names that they were saved under. Files are mapped, never read whole."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from optimum_tpu.checkpoint.hub import Repository
from optimum_tpu.errors import CheckpointError, first_line
from optimum_tpu.graph.tensors import TensorType

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
_INDEX_SUFFIX = ".index.json"


def locate(repository: Repository, candidates: Collection[str] = MODEL_FILES) -> str | dict[str, str]:
    """Returns the name of the one weight file, or the file of each tensor as an index lists them."""
    names = []
    for candidate in candidates:
        names += [candidate, candidate + _INDEX_SUFFIX]
    if not repository.is_online:  # whichever form is cached will do
        names = [name for name in names if repository.on_disk(name)] or names
    for name in names:
        if not name.endswith(_INDEX_SUFFIX):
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
    """A checkpoint's weight files. A tensor can be read once it has been fetched."""

    def __init__(self, repository: Repository, candidates: Collection[str] = MODEL_FILES) -> None:
        self._repository = repository
        self._paths: dict[str, Path] = {}  # of the files that were fetched
        self._types: dict[Path, dict[str, TensorType]] = {}
        self._unpickled = lru_cache(maxsize=2)(_unpickle)
        found = locate(repository, candidates)
        if isinstance(found, str):
            self._file_of = dict.fromkeys(self._fetch_files([found]), found)
        else:
            self._file_of = found
        self.names = list(self._file_of)

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def fetch(self, names: Collection[str]) -> None:
        """Downloads just the files that hold these tensors, and checks that they are whole."""
        new_files = sorted({self._file_of[name] for name in names} - self._paths.keys())
        held = set(self._fetch_files(new_files))
        for name in names:
            file = self._file_of[name]
            if file in new_files and name not in held:
                raise CheckpointError(f"the tensor {name} is missing from {self._paths[file]}")

    def read(self, name: str) -> Tensor:
        path = self._paths[self._file_of[name]]
        if path.suffix != ".safetensors":
            return self._unpickled(path)[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(name)

    def type(self, name: str) -> TensorType:
        """Returns a tensor's shape and type. A file is opened once for all of its tensors, and none is read."""
        path = self._paths[self._file_of[name]]
        if path not in self._types:
            tensors = load_file(path) if path.suffix == ".safetensors" else self._unpickled(path)
            self._types[path] = {key: TensorType(tuple(x.shape), x.dtype) for key, x in tensors.items()}
        return self._types[path][name]

    def _fetch_files(self, files: list[str]) -> list[str]:
        """Downloads the files, and returns the names of the tensors in them."""
        paths = self._repository.fetch(files)
        self._paths.update(zip(files, paths))
        return [name for path in paths for name in self._names_in(path)]

    def _names_in(self, path: Path) -> list[str]:
        try:
            if path.suffix != ".safetensors":
                return list(self._unpickled(path))
            with safe_open(path, "pt") as file:
                return list(file.keys())
        except Exception as error:
            cause = first_line(error)[:200]
            raise CheckpointError(f"{path} is truncated or damaged ({cause}): delete it and fetch it again") from error


def _unpickle(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:
        is_zipped = file.read(2) == b"PK"  # the format before PyTorch 1.6 cannot be mapped
    return torch.load(path, "cpu", weights_only=True, mmap=is_zipped)
