"""Finds a checkpoint's files, in a folder or on the Hub."""

import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from optimum_tpu.checkpoint.failures import explained
from optimum_tpu.checkpoint.remote import Remote
from optimum_tpu.errors import CheckpointError
from optimum_tpu.options import LoadOptions

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_LIKELY_FILES = (CONFIG, ADAPTER_CONFIG, "tokenizer_config.json")  # of a model, an adapter and a tokenizer
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Repository:
    """A folder, or one commit of a model on the Hub.

    The commit is chosen at the first use and then kept, so whatever belongs together must share one instance.
    """

    model_id: str
    options: LoadOptions

    @classmethod
    def of(cls, model: "str | Repository", options: LoadOptions) -> "Repository":
        """Returns the repository that an id or a folder names. One that is given keeps its commit."""
        return model if isinstance(model, Repository) else cls(model, options)

    @property
    def is_local(self) -> bool:
        return Path(self.model_id).is_dir()

    @property
    def is_online(self) -> bool:
        """Whether the Hub answered when the commit was chosen."""
        return not self.is_local and self._remote.is_online

    @property
    def commit(self) -> str | None:
        return None if self.is_local else self._remote.commit

    @property
    def folder(self) -> Path:
        """The root of the files that are on the disk."""
        return Path(self.model_id) if self.is_local else self._remote.snapshot.folder

    @property
    def hub_keywords(self) -> dict[str, Any]:
        """What transformers' `from_pretrained` functions take to read the same commit."""
        if self.is_local:
            return self.options.hub
        return self.options.hub | {"revision": self.commit, "local_files_only": not self.is_online}

    @cached_property
    def adapter_settings(self) -> Any:
        """The content of `adapter_config.json`, or None for a whole model."""
        if self.is_online:
            self.find(CONFIG)  # for an adapter this leaves a mark, so that its snapshot does not look whole
        elif self.on_disk(CONFIG) and not self.on_disk(ADAPTER_CONFIG):
            return None  # transformers asks for this file only where peft is installed, so it may have no mark
        return self.json(ADAPTER_CONFIG)

    @cached_property
    def base(self) -> "Repository":
        """The model that this adapter names. A whole model is its own base."""
        if (settings := self.adapter_settings) is None:
            return self
        if not (base_id := settings.get("base_model_name_or_path")):
            raise CheckpointError(f"{ADAPTER_CONFIG} of {self.model_id} has no base_model_name_or_path")
        return Repository(base_id, replace(self.options, revision=settings.get("revision"), subfolder=None))

    def on_disk(self, name: str) -> Path | None:
        """Returns the file if it needs no download."""
        path = self.folder / self._path_in_repository(name)
        return path if path.is_file() else None

    def is_settled(self, name: str) -> bool:
        """Returns whether this file was asked for before, and either came or proved absent."""
        if self.is_local or self.on_disk(name):
            return True
        return self._remote.snapshot.is_marked_absent(self._path_in_repository(name))

    def find(self, name: str) -> Path | None:
        """Downloads the file if need be. Returns None if there is no such file, and raises if that is not known."""
        if path := self.on_disk(name):
            return path
        return None if self.is_local else self._remote.download(self._path_in_repository(name))

    def json(self, name: str) -> Any:
        """Returns the content of a JSON file, or None if there is no such file."""
        with explained(self.model_id, name):
            path = self.find(name)
            return json.loads(path.read_bytes()) if path else None

    def size(self, name: str) -> int | None:
        """Returns the file's size without a download, or None if there is no such file."""
        if path := self.on_disk(name):
            return path.stat().st_size
        return None if self.is_local else self._remote.size(self._path_in_repository(name))

    def names(self) -> list[str] | None:
        """Lists the files of a model on the Hub. Returns None if there is no list, as on some mirrors."""
        paths = self._remote.listing()
        if paths is None:
            return None
        subfolder = self.options.subfolder or ""
        inside = [path for path in map(PurePosixPath, paths) if path.is_relative_to(subfolder)]
        return sorted(str(path.relative_to(subfolder)) for path in inside)

    def fetch(self, names: Collection[str]) -> list[Path]:
        """Returns the paths of these weight files. If the disk is too small, it raises before any download."""
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            if not self.is_local:
                to_download = [name for name in names if not self.on_disk(name)]
                self._remote.check_disk(sum(size or 0 for size in pool.map(self.size, to_download)))
            found = list(pool.map(self.find, names))
        paths = []
        for name, path in zip(names, found):
            if path is None:
                raise CheckpointError(f"the weight file {name} of {self.model_id} is missing")
            paths.append(path)
        return paths

    def save_ref(self) -> None:
        """Makes this the commit that its branch or tag means without the Hub. Call it once the files are there."""
        if self.is_online:
            self._remote.save_ref()

    @cached_property
    def _remote(self) -> Remote:
        return Remote.pin(self.model_id, self.options, map(self._path_in_repository, _LIKELY_FILES))

    def _path_in_repository(self, name: str) -> str:
        """Returns a file's path with the subfolder. A name may come from an index, so it is not trusted."""
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{self.model_id} names a file outside itself: {name}")
        return str(PurePosixPath(self.options.subfolder or "", path))
