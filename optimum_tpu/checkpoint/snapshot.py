"""What the Hub's cache holds of one commit of a model. Nothing here contacts the Hub."""

import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub.file_download import repo_folder_name

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model in the cache. Its methods take paths from the root of the repository."""

    model_id: str
    cache_dir: Path
    commit: str

    @classmethod
    def cached(cls, model_id: str, cache_dir: Path, revision: str) -> "Snapshot | None":
        """Returns the snapshot that the cache has for this branch, tag or commit, if any."""
        ref = _storage(model_id, cache_dir) / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        snapshot = cls(model_id, cache_dir, commit)
        return snapshot if COMMIT.fullmatch(commit) and snapshot.folder.is_dir() else None

    @property
    def folder(self) -> Path:
        return _storage(self.model_id, self.cache_dir) / "snapshots" / self.commit

    def is_marked_absent(self, path: str) -> bool:
        """Returns whether the Hub once answered 404 for this file."""
        return hf.try_to_load_from_cache(self.model_id, path, self.cache_dir, self.commit) is hf._CACHED_NO_EXIST

    @cached_property
    def listing(self) -> frozenset[str] | None:
        """All of the commit's files, where `snapshot_download` saved their names. Its older releases do not."""
        if not hasattr(hf, "get_cached_repo_tree"):
            return None
        try:
            files = hf.get_cached_repo_tree(self.model_id, revision=self.commit, cache_dir=self.cache_dir)
        except hf.errors.CachedRepoTreeNotFoundError:
            return None
        return frozenset(file.path for file in files)

    @cached_property
    def looks_whole(self) -> bool:
        """Whether `snapshot_download` seems to have made it, which marks no file as absent.

        No loader asks for `.gitattributes`, and a loader that got as far as the weights has left a mark on its way.
        """
        if (self.folder / ".gitattributes").exists():
            return True
        has_marks = (_storage(self.model_id, self.cache_dir) / ".no_exist" / self.commit).exists()
        has_weights = any(file.suffix in (".safetensors", ".bin") for file in self.folder.rglob("*"))
        return has_weights and not has_marks

    def save_ref(self, revision: str) -> None:
        """Points a branch or tag at this commit, which a download by the commit's hash does not do."""
        is_saved = self == Snapshot.cached(self.model_id, self.cache_dir, revision)
        if revision == self.commit or is_saved:
            return
        ref = _storage(self.model_id, self.cache_dir) / "refs" / revision
        draft = ref.with_name(f"{ref.name}.{uuid.uuid4().hex}.tmp")
        with suppress(OSError):  # the cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(self.commit)
            draft.replace(ref)  # another process may be reading it


def _storage(model_id: str, cache_dir: Path) -> Path:
    """Returns the folder that holds all of a model's commits."""
    return cache_dir / repo_folder_name(repo_id=model_id, repo_type="model")
