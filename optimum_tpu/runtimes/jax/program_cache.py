"""Keeps JAX's persistent cache of compiled programs in this package's folder, and makes its writes safe."""

from dataclasses import dataclass
from pathlib import Path

import jax
from jax._src import compilation_cache, distributed

from optimum_tpu import disk_cache


@dataclass(frozen=True)
class _Entries:
    """Replaces JAX's store, which has no checksum, writes in place and never replaces a damaged entry."""

    _path: Path

    def get(self, key: str) -> bytes | None:
        return disk_cache.read(self._path / key)

    def put(self, key: str, value: bytes) -> None:
        disk_cache.write(self._path / key, value)


def keep_programs() -> None:
    """Sets up the cache of compiled programs, unless the process already has one."""
    if not jax.config.values["jax_compilation_cache_dir"] and (folder := disk_cache.folder("jax")):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # There is no public way to choose the store. A JAX that ignores this uses its own, in the same folder.
        vars(compilation_cache)["_cache"] = _Entries(folder)


def keep_programs_on_every_host() -> None:
    """Lets every host write, where JAX lets only process 0: each has its own disk, and one that compiles holds up all.

    Call this once the devices are open. From then on JAX needs the number only if the hosts share their compilations.
    """
    settings = jax.config.values
    shares = settings.get("jax_share_binary_between_hosts") or settings.get("jax_enable_pgle")
    if isinstance(vars(compilation_cache).get("_cache"), _Entries) and not shares:
        distributed.global_state.process_id = 0
