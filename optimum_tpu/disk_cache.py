"""Where captured graphs, compiled programs and kernels' verdicts are kept between runs. It can be deleted at will."""

import hashlib
import logging
import os
import tempfile
import threading
from pathlib import Path

VARIABLE = "OPTIMUM_TPU_CACHE"
logger = logging.getLogger(__name__)
_warned: set[tuple[Path, str | None]] = set()
_warned_lock = threading.Lock()  # programs are compiled and stored side by side


def root() -> Path | None:
    """Returns the cache's folder, or None if the cache is switched off."""
    chosen = os.environ.get(VARIABLE)
    if chosen == "off":
        return None
    if chosen:
        return Path(chosen).expanduser()
    all_caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(all_caches, "optimum-tpu").expanduser()


def folder(name: str) -> Path | None:
    """Returns the folder for one kind of entry, or None if the cache is off or the folder cannot be made.

    A read-only folder is still returned: its entries can be used.
    """
    if (base := root()) is None:
        return None
    try:
        (base / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        _warn(base, error.strerror)
        return None
    return base / name


def source_digest(package: Path) -> str:
    """Returns a digest of the Python files under a folder, for the keys of entries that they compute."""
    return digest(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read(path: Path) -> bytes | None:
    """Returns what `write` wrote, or None if the entry is absent or damaged."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    except OSError as error:
        logger.warning(f"The cached {path} cannot be read ({error.strerror}), so it is made again.")
        return None
    if checksum != digest(content).encode():
        logger.warning(f"The cached {path} is damaged, so it is made again.")
        return None
    return content


def write(path: Path, content: bytes) -> None:
    """Stores an entry under its checksum, so that another process sees all of it or none.

    A failure is only a warning: it costs the next start's time.
    """
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(digest(content).encode() + b"\n" + content)
            os.replace(draft, path)
    except OSError as error:
        _warn(path.parent, error.strerror)


def _warn(path: Path, cause: str | None) -> None:
    """Warns once for each folder and cause."""
    with _warned_lock:
        if (path, cause) in _warned:
            return
        _warned.add((path, cause))
    logger.warning(f"Cannot write to the cache in {path} ({cause}), so every start compiles. {VARIABLE} moves it.")
