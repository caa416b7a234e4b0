"""Finds a checkpoint's files, in a folder or on the Hub."""

import json
import logging
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors

from optimum_tpu.checkpoint.failures import cause_of, explained, is_absence, retried
from optimum_tpu.checkpoint.snapshot import COMMIT, Snapshot
from optimum_tpu.errors import CheckpointError
from optimum_tpu.options import LoadOptions

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_PARALLEL_DOWNLOADS = 8
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PinnedCommit:
    """The commit that every file of a repository is taken from."""

    snapshot: Snapshot
    is_online: bool  # whether the Hub named the commit, rather than the cache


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
        return not self.is_local and self._pinned.is_online

    @property
    def commit(self) -> str | None:
        return None if self.is_local else self._snapshot.commit

    @property
    def folder(self) -> Path:
        """The root of the files that are on the disk."""
        return Path(self.model_id) if self.is_local else self._snapshot.folder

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
        options = replace(self.options, revision=settings.get("revision"), subfolder=None)
        return Repository(settings["base_model_name_or_path"], options)

    def on_disk(self, name: str) -> Path | None:
        """Returns the file if it needs no download."""
        path = self.folder / self._path_in_repository(name)
        return path if path.is_file() else None

    def is_settled(self, name: str) -> bool:
        """Returns whether this file was asked for before, and either came or proved absent."""
        return (
            self.is_local or bool(self.on_disk(name)) or self._snapshot.is_marked_absent(self._path_in_repository(name))
        )

    def find(self, name: str) -> Path | None:
        """Downloads the file if need be. Returns None if there is no such file, and raises if that is not known."""
        if path := self.on_disk(name):
            return path
        return None if self._is_absent(name) else self._download(name)

    def json(self, name: str) -> Any:
        """Returns the content of a JSON file, or None if there is no such file."""
        with explained(self.model_id, name):
            path = self.find(name)
            return json.loads(path.read_bytes()) if path else None

    def size(self, name: str) -> int | None:
        """Returns the file's size without a download, or None if there is no such file."""
        if path := self.on_disk(name):
            return path.stat().st_size
        if self._is_absent(name):
            return None
        self._refuse_offline(name)
        with explained(self.model_id, name):
            try:
                url = hf.hf_hub_url(self.model_id, self._path_in_repository(name), revision=self.commit)
                return hf.get_hf_file_metadata(url, token=self.options.token, retry_on_errors=True).size or 0
            except errors.HfHubHTTPError as error:
                if not is_absence(error):
                    raise
                self._download(name)  # only a download marks the absence in the cache
                return None

    def names(self) -> list[str] | None:
        """Lists the files of a model on the Hub. Returns None if there is no list, as on some mirrors."""
        paths: Collection[str] | None = self._snapshot.listing
        if paths is None:
            paths = self._ask_for_listing()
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
                self._check_disk(sum(size or 0 for size in pool.map(self.size, to_download)))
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
            self._snapshot.save_ref(self._revision)

    @property
    def _snapshot(self) -> Snapshot:
        return self._pinned.snapshot

    @property
    def _revision(self) -> str:
        return self.options.revision or hf.constants.DEFAULT_REVISION

    @property
    def _cache_dir(self) -> Path:
        return Path(self.options.cache_dir or hf.constants.HF_HUB_CACHE).expanduser().absolute()

    @property
    def _is_offline(self) -> bool:
        return self.options.local_files_only or hf.is_offline_mode()

    @cached_property
    def _pinned(self) -> _PinnedCommit:
        """Asks the Hub for the revision's commit, and falls back on the cached one without waiting for retries."""
        with explained(self.model_id, "files"):
            hf.utils.validate_repo_id(self.model_id)
            cached = Snapshot.cached(self.model_id, self._cache_dir, self._revision)
            if self._is_offline:
                if cached is None:
                    raise CheckpointError(
                        f"{self.model_id} is not a folder, and is not in the cache (revision {self._revision}), "
                        "and HF_HUB_OFFLINE or local_files_only forbids a download"
                    )
                return _PinnedCommit(cached, is_online=False)
            try:
                snapshot = Snapshot(self.model_id, self._cache_dir, self._ask_for_commit(retry=cached is None))
            except Exception as error:  # the classes of network errors differ between releases of huggingface_hub
                if cached is None or isinstance(error, errors.RevisionNotFoundError):
                    raise
                logger.warning("Using the cached commit %s of %s: %s", cached.commit, self.model_id, cause_of(error))
                return _PinnedCommit(cached, is_online=False)
        if cached is None:  # an older commit keeps the name until this one can take its place
            snapshot.save_ref(self._revision)
        return _PinnedCommit(snapshot, is_online=True)

    def _ask_for_commit(self, retry: bool) -> str:
        """Returns the commit that the revision names.

        The Hub names it in its answer for any file. A mirror may do so only for one that exists.
        """
        for name in (CONFIG, ADAPTER_CONFIG, "tokenizer_config.json"):
            url = hf.hf_hub_url(self.model_id, self._path_in_repository(name), revision=self._revision)
            try:
                commit = hf.get_hf_file_metadata(url, token=self.options.token, retry_on_errors=retry).commit_hash
            except errors.HfHubHTTPError as error:
                if not is_absence(error):
                    raise
                commit = error.response.headers.get(hf.constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            if commit and COMMIT.fullmatch(commit):
                return commit
        raise CheckpointError(
            f"the Hub names no commit for {self.model_id}: check the name, the revision and HF_ENDPOINT"
        )

    def _ask_for_listing(self) -> list[str] | None:
        """Returns the paths of all the commit's files, or None if the Hub is not to be asked or has no list."""
        if self._is_offline or (not self.is_online and self._snapshot.looks_whole):
            return None
        request = partial(hf.list_repo_files, self.model_id, revision=self.commit, token=self.options.token)
        with explained(self.model_id, "list of files"):
            try:
                return retried(request)
            except errors.HfHubHTTPError as error:
                if error.response.status_code == HTTPStatus.NOT_FOUND:
                    return None
                raise

    def _is_absent(self, name: str) -> bool:
        """Returns whether a file that is not on the disk is known not to exist, without asking the Hub."""
        if self.is_local:
            return True
        snapshot = self._snapshot
        path = self._path_in_repository(name)
        if snapshot.is_marked_absent(path):
            return True
        if snapshot.listing is not None:
            return path not in snapshot.listing
        return not self.is_online and snapshot.looks_whole

    def _download(self, name: str) -> Path | None:
        """Returns the downloaded file, or None if the Hub has no such file."""
        self._refuse_offline(name)
        keywords: dict[str, Any] = self.options.hub | {"revision": self.commit}
        with explained(self.model_id, name):
            try:
                return Path(retried(lambda: hf.hf_hub_download(self.model_id, name, **keywords)))
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                if not is_absence(error):
                    raise
                return None

    def _refuse_offline(self, name: str) -> None:
        if self._is_offline:
            raise CheckpointError(
                f"the {name} of {self.model_id} is not in the cache, and HF_HUB_OFFLINE or local_files_only forbids "
                f"a download: load it once online, or load the folder {self.folder} to use just what is there"
            )

    def _path_in_repository(self, name: str) -> str:
        """Returns a file's path with the subfolder. A name may come from an index, so it is not trusted."""
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise CheckpointError(f"{self.model_id} names a file outside itself: {name}")
        return str(PurePosixPath(self.options.subfolder or "", path))

    def _check_disk(self, needed: int) -> None:
        """Raises unless the cache's disk has this many bytes free."""
        folder = self._cache_dir
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(nearest_existing).free
        if needed > free:
            raise CheckpointError(
                f"{self.model_id} needs {needed / 1e9:.3g} GB of disk, and {folder} has {free / 1e9:.3g} GB free: "
                "point HF_HOME (or cache_dir) at a larger disk, or at /dev/shm"
            )
