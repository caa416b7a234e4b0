"""Finds a checkpoint's files, in a folder or on the Hub, and says in one line what went wrong."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import huggingface_hub as hf
from huggingface_hub import errors

from optimum_tpu.checkpoint.snapshot import COMMIT, Snapshot
from optimum_tpu.errors import CheckpointError, OptimumTPUError
from optimum_tpu.options import LoadOptions

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_RETRY_SECONDS = (1, 4)
_Result = TypeVar("_Result")
logger = logging.getLogger(__name__)


def _is_outage(error: BaseException) -> bool:
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.status_code == 429 or error.response.status_code >= 500


def _underlying(error: BaseException) -> BaseException:
    """huggingface_hub reports most failed downloads as a file that the cache lacks."""
    return (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error


def _is_absence(error: BaseException) -> bool:
    """Whether the answer was that there is no such file. A mirror's 404 may lack the Hub's code for that."""
    error = _underlying(error)
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _retried(request: Callable[[], _Result]) -> _Result:
    """Retries what huggingface_hub does not: a 5xx for a file's content and, in older releases, a listing."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if not _is_outage(error):
                raise
        time.sleep(seconds)
    return request()


def _cause(error: BaseException) -> str:
    """Says in one line why a request failed."""
    error = _underlying(error)
    if isinstance(error, errors.HfHubHTTPError) and _is_outage(error):
        return f"the Hub answered {error.response.status_code} {error.response.reason_phrase}"
    return " ".join(str(error).split())[:400]


def _explain(model_id: str, what: str, error: BaseException) -> str:
    cause: BaseException | None = error
    while cause:  # transformers wraps the Hub's errors in its own
        if isinstance(cause, errors.GatedRepoError):
            page = f"https://huggingface.co/{model_id}"
            if cause.response.status_code == 401:
                return (
                    f"{model_id} is gated and no valid token was sent: set HF_TOKEN, and accept the licence at {page}"
                )
            return f"{model_id} is gated and your account has no access yet: accept the licence at {page}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{model_id} has no such revision"
        if isinstance(cause, (errors.RepositoryNotFoundError, errors.HFValidationError)):
            return f"{model_id} is neither a folder nor a model on the Hub: check the name, or set HF_TOKEN"
        cause = cause.__cause__ or cause.__context__
    if "trust_remote_code" in str(error):
        return f"{model_id} ships code of its own: read it, then pass trust_remote_code=True (--trust-remote-code)"
    return f"cannot load the {what} of {model_id}: {_cause(error)}"


@contextmanager
def explained(model_id: str, what: str) -> Iterator[None]:
    try:
        yield
    except OptimumTPUError:
        raise
    except Exception as error:
        raise CheckpointError(_explain(model_id, what, error)) from error


@dataclass(frozen=True)
class _Pin:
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
        return model if isinstance(model, Repository) else cls(model, options)

    @property
    def is_local(self) -> bool:
        return Path(self.model_id).is_dir()

    @property
    def is_online(self) -> bool:
        """Whether the Hub answered when the commit was chosen."""
        return not self.is_local and self._pin.is_online

    @property
    def commit(self) -> str | None:
        return None if self.is_local else self._pin.snapshot.commit

    @property
    def folder(self) -> Path:
        """The root of the files that are on the disk."""
        return Path(self.model_id) if self.is_local else self._pin.snapshot.folder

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
        path = self.folder / self._inside(name)
        return path if path.is_file() else None

    def is_settled(self, name: str) -> bool:
        """Whether this file was asked for before, and either came or proved absent."""
        return self.is_local or bool(self.on_disk(name)) or self._pin.snapshot.is_marked_absent(self._inside(name))

    def find(self, name: str) -> Path | None:
        """Downloads the file if need be. Returns None if there is no such file, and raises if that is not known."""
        if path := self.on_disk(name):
            return path
        return None if self._is_absent(name) else self._download(name)

    def json(self, name: str) -> Any:
        with explained(self.model_id, name):
            return json.loads(path.read_bytes()) if (path := self.find(name)) else None

    def size(self, name: str) -> int | None:
        """Returns the file's size without a download, or None if there is no such file."""
        if path := self.on_disk(name):
            return path.stat().st_size
        if self._is_absent(name):
            return None
        self._refuse_offline(name)
        with explained(self.model_id, name):
            try:
                url = hf.hf_hub_url(self.model_id, self._inside(name), revision=self.commit)
                return hf.get_hf_file_metadata(url, token=self.options.token, retry_on_errors=True).size or 0
            except errors.HfHubHTTPError as error:
                if not _is_absence(error):
                    raise
                self._download(name)  # only a download marks the absence in the cache
                return None

    def names(self) -> list[str] | None:
        """Lists the files of a model on the Hub. Returns None if there is no list, as on some mirrors."""
        snapshot = self._pin.snapshot
        paths: Collection[str] | None = snapshot.listing
        if paths is None:
            if self._is_offline or (not self.is_online and snapshot.looks_whole):
                return None
            request = partial(hf.list_repo_files, self.model_id, revision=self.commit, token=self.options.token)
            with explained(self.model_id, "list of files"):
                try:
                    paths = _retried(request)
                except errors.HfHubHTTPError as error:
                    if error.response.status_code == 404:
                        return None
                    raise
        subfolder = self.options.subfolder or ""
        inside = [path for path in map(PurePosixPath, paths) if path.is_relative_to(subfolder)]
        return sorted(str(path.relative_to(subfolder)) for path in inside)

    def fetch(self, names: Collection[str]) -> list[Path]:
        """All of them, or an error before the first byte if the disk is too small."""
        with ThreadPoolExecutor(8) as pool:
            if not self.is_local:
                absent = [name for name in names if not self.on_disk(name)]
                self._check_disk(sum(size or 0 for size in pool.map(self.size, absent)))
            paths = dict(zip(names, pool.map(self.find, names)))
        if missing := [name for name, path in paths.items() if path is None]:
            raise CheckpointError(f"the weight file {missing[0]} of {self.model_id} is missing")
        return [path for path in paths.values() if path]

    def save_ref(self) -> None:
        """Makes this the commit that its branch or tag means without the Hub. Call it once the files are there."""
        if self.is_online:
            self._pin.snapshot.save_ref(self._revision)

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
    def _pin(self) -> _Pin:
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
                return _Pin(cached, is_online=False)
            try:
                snapshot = Snapshot(self.model_id, self._cache_dir, self._ask_for_commit(retry=cached is None))
            except Exception as error:  # the classes of network errors differ between releases of huggingface_hub
                if cached is None or isinstance(error, errors.RevisionNotFoundError):
                    raise
                logger.warning("Using the cached commit %s of %s: %s", cached.commit, self.model_id, _cause(error))
                return _Pin(cached, is_online=False)
        if cached is None:  # an older commit keeps the name until this one can take its place
            snapshot.save_ref(self._revision)
        return _Pin(snapshot, is_online=True)

    def _ask_for_commit(self, retry: bool) -> str:
        """The Hub names the commit in its answer for any file. A mirror may do so only for one that exists."""
        for name in (CONFIG, ADAPTER_CONFIG, "tokenizer_config.json"):
            url = hf.hf_hub_url(self.model_id, self._inside(name), revision=self._revision)
            try:
                commit = hf.get_hf_file_metadata(url, token=self.options.token, retry_on_errors=retry).commit_hash
            except errors.HfHubHTTPError as error:
                if not _is_absence(error):
                    raise
                commit = error.response.headers.get(hf.constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            if commit and COMMIT.fullmatch(commit):
                return commit
        raise CheckpointError(
            f"the Hub names no commit for {self.model_id}: check the name, the revision and HF_ENDPOINT"
        )

    def _is_absent(self, name: str) -> bool:
        """Whether a file that is not on the disk is known not to exist, without asking the Hub."""
        if self.is_local:
            return True
        snapshot, path = self._pin.snapshot, self._inside(name)
        if snapshot.is_marked_absent(path):
            return True
        if snapshot.listing is not None:
            return path not in snapshot.listing
        return not self.is_online and snapshot.looks_whole

    def _download(self, name: str) -> Path | None:
        self._refuse_offline(name)
        keywords: dict[str, Any] = self.options.hub | {"revision": self.commit}
        with explained(self.model_id, name):
            try:
                return Path(_retried(lambda: hf.hf_hub_download(self.model_id, name, **keywords)))
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                if not _is_absence(error):
                    raise
                return None

    def _refuse_offline(self, name: str) -> None:
        if self._is_offline:
            raise CheckpointError(
                f"the {name} of {self.model_id} is not in the cache, and HF_HUB_OFFLINE or local_files_only forbids "
                f"a download: load it once online, or load the folder {self.folder} to use just what is there"
            )

    def _inside(self, name: str) -> str:
        path = PurePosixPath(self.options.subfolder or "", name)
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{self.model_id} names a file outside itself: {name}")
        return str(path)

    def _check_disk(self, needed: int) -> None:
        folder = self._cache_dir
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            raise CheckpointError(
                f"{self.model_id} needs {needed / 1e9:.3g} GB of disk, and {folder} has {free / 1e9:.3g} GB free: "
                "point HF_HOME (or cache_dir) at a larger disk, or at /dev/shm"
            )
