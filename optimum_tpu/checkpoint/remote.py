"""One commit of a model on the Hub: which one it is, and the requests for what the cache lacks of it."""

import logging
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from huggingface_hub import errors

from optimum_tpu.checkpoint.failures import cause_of, explained, is_absence, retried
from optimum_tpu.checkpoint.snapshot import COMMIT, Snapshot
from optimum_tpu.errors import CheckpointError
from optimum_tpu.options import LoadOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Remote:
    """The commit that every file of a model is taken from. Its methods take paths from the root of the repository."""

    snapshot: Snapshot
    options: LoadOptions
    is_online: bool  # whether the Hub named the commit, rather than the cache

    @classmethod
    def pin(cls, model_id: str, options: LoadOptions, likely_paths: Iterable[str]) -> "Remote":
        """Asks the Hub for the revision's commit, and falls back on the cached one without waiting for retries.

        `likely_paths` are files of which the model should have at least one.
        """
        revision = _revision(options)
        with explained(model_id, "files"):
            hf.utils.validate_repo_id(model_id)
            cache_dir = Path(options.cache_dir or hf.constants.HF_HUB_CACHE).expanduser().absolute()
            cached = Snapshot.cached(model_id, cache_dir, revision)
            if _forbids_downloads(options):
                if cached is None:
                    raise CheckpointError(
                        f"{model_id} is not a folder, and is not in the cache (revision {revision}), "
                        "and HF_HUB_OFFLINE or local_files_only forbids a download"
                    )
                return cls(cached, options, is_online=False)
            try:
                commit = _ask_for_commit(model_id, options, likely_paths, retry=cached is None)
            except Exception as error:  # the classes of network errors differ between releases of huggingface_hub
                if cached is None or isinstance(error, errors.RevisionNotFoundError):
                    raise
                logger.warning("Using the cached commit %s of %s: %s", cached.commit, model_id, cause_of(error))
                return cls(cached, options, is_online=False)
        snapshot = Snapshot(model_id, cache_dir, commit)
        if cached is None:  # an older commit keeps the name until this one can take its place
            snapshot.save_ref(revision)
        return cls(snapshot, options, is_online=True)

    @property
    def model_id(self) -> str:
        return self.snapshot.model_id

    @property
    def commit(self) -> str:
        return self.snapshot.commit

    def download(self, path: str) -> Path | None:
        """Downloads a file that is not in the cache. Returns None if there is no such file."""
        if self._is_known_absent(path):
            return None
        self._refuse_offline(path)
        keywords: dict[str, Any] = self.options.hub | {"revision": self.commit, "subfolder": None}
        with explained(self.model_id, path):
            try:
                return Path(retried(lambda: hf.hf_hub_download(self.model_id, path, **keywords)))
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                if not is_absence(error):
                    raise
                return None

    def size(self, path: str) -> int | None:
        """Asks for the size of a file that is not in the cache. Returns None if there is no such file."""
        if self._is_known_absent(path):
            return None
        self._refuse_offline(path)
        with explained(self.model_id, path):
            try:
                url = hf.hf_hub_url(self.model_id, path, revision=self.commit)
                return hf.get_hf_file_metadata(url, token=self.options.token, retry_on_errors=True).size or 0
            except errors.HfHubHTTPError as error:
                if not is_absence(error):
                    raise
                self.download(path)  # only a download marks the absence in the cache
                return None

    def listing(self) -> Collection[str] | None:
        """Returns the paths of all the commit's files, or None if the Hub is not to be asked or has no list."""
        if self.snapshot.listing is not None:
            return self.snapshot.listing
        if _forbids_downloads(self.options) or self._is_taken_for_whole:
            return None
        request = partial(hf.list_repo_files, self.model_id, revision=self.commit, token=self.options.token)
        with explained(self.model_id, "list of files"):
            try:
                return retried(request)
            except errors.HfHubHTTPError as error:
                if error.response.status_code == HTTPStatus.NOT_FOUND:
                    return None
                raise

    def check_disk(self, needed: int) -> None:
        """Raises unless the cache's disk has this many bytes free."""
        folder = self.snapshot.cache_dir
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(nearest_existing).free
        if needed > free:
            raise CheckpointError(
                f"{self.model_id} needs {needed / 1e9:.3g} GB of disk, and {folder} has {free / 1e9:.3g} GB free: "
                "point HF_HOME (or cache_dir) at a larger disk, or at /dev/shm"
            )

    def save_ref(self) -> None:
        """Points the revision at this commit in the cache."""
        self.snapshot.save_ref(_revision(self.options))

    @property
    def _is_taken_for_whole(self) -> bool:
        """Whether the cached files count as all that there are, for want of the Hub."""
        return not self.is_online and self.snapshot.looks_whole

    def _is_known_absent(self, path: str) -> bool:
        """Tells whether a file that is not in the cache is known not to exist, without asking the Hub."""
        if self.snapshot.is_marked_absent(path):
            return True
        if self.snapshot.listing is not None:
            return path not in self.snapshot.listing
        return self._is_taken_for_whole

    def _refuse_offline(self, path: str) -> None:
        if _forbids_downloads(self.options):
            raise CheckpointError(
                f"the {path} of {self.model_id} is not in the cache, and HF_HUB_OFFLINE or local_files_only forbids "
                f"a download: load it once online, or load the folder {self.snapshot.folder} to use just what is there"
            )


def _revision(options: LoadOptions) -> str:
    return options.revision or hf.constants.DEFAULT_REVISION


def _forbids_downloads(options: LoadOptions) -> bool:
    return options.local_files_only or hf.is_offline_mode()


def _ask_for_commit(model_id: str, options: LoadOptions, likely_paths: Iterable[str], retry: bool) -> str:
    """Returns the commit that the revision names.

    The Hub names it in its answer for any file. A mirror may do so only for one that exists.
    """
    for path in likely_paths:
        url = hf.hf_hub_url(model_id, path, revision=_revision(options))
        try:
            commit = hf.get_hf_file_metadata(url, token=options.token, retry_on_errors=retry).commit_hash
        except errors.HfHubHTTPError as error:
            if not is_absence(error):
                raise
            commit = error.response.headers.get(hf.constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
        if commit and COMMIT.fullmatch(commit):
            return commit
    raise CheckpointError(f"the Hub names no commit for {model_id}: check the name, the revision and HF_ENDPOINT")
