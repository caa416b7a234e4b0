"""What the check at load found for a tuned kernel, and how that is kept with the compile cache."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from optimum_tpu import disk_cache

FOLDER = "kernels"
_COMPILERS = ("jax", "jaxlib", "libtpu", "torch-xla")


@dataclass(frozen=True)
class Verdict:
    kernel: str
    layer: str
    device_kind: str
    problem: str | None  # why the portable path is used instead

    def __str__(self) -> str:
        return f"the {self.kernel} for {self.layer} {self.problem or 'agrees with the portable path'}"


def kept(key: str) -> Verdict | None:
    """Returns a kept verdict. `key` holds all that it depends on, but for this package and the compilers' versions."""
    path = _path(key)
    return _read(path) if path else None


def keep(key: str, verdict: Verdict) -> None:
    if path := _path(key):
        disk_cache.write(path, json.dumps(asdict(verdict)).encode())


def all_kept() -> list[Verdict]:
    """Lists the verdicts that still hold: those of this package's code and the installed compilers."""
    root = disk_cache.root()
    paths = root.glob(f"{FOLDER}/{_installation()}-*") if root else ()
    return sorted(set(filter(None, map(_read, paths))), key=str)


def _read(path: Path) -> Verdict | None:
    content = disk_cache.read(path)
    return Verdict(**json.loads(content)) if content else None


def _path(key: str) -> Path | None:
    folder = disk_cache.folder(FOLDER)
    return folder / f"{_installation()}-{disk_cache.digest(key.encode())}" if folder else None


@cache
def _installation() -> str:
    parts = [disk_cache.source_digest(Path(disk_cache.__file__).parent)]
    for package in _COMPILERS:
        with suppress(metadata.PackageNotFoundError):
            parts.append(f"{package} {metadata.version(package)}")
    return disk_cache.digest(repr(parts).encode())
