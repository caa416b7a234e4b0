"""Files on a disk or in an object store, through fsspec. Whatever a driver raises comes out as an OSError."""

import errno
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from packaging.version import Version

from optimum_tpu.errors import InvalidInputError, OptimumTPUError, first_line

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")

_SCHEME = re.compile(r"([A-Za-z][\w+.-]*)://")
_DRIVERS = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs", "s3a": "s3fs"}
_OLDEST_DRIVER = "2025.9.0"  # much older ones overwrite an object that they were asked to create
# What stores call the checksum of an object's contents: Google's, the Hub's two, then S3's, HTTP's and Azure's.
_CHECKSUMS = ("crc32c", "blob_id", "xet_hash", "ETag", "etag")
_TIMES = ("mtime", "created")  # on a disk the second is the inode's, which no program can set back
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True)
class Stamp:
    """What changes when a file is written."""

    size: int
    checksum: str | None = None  # the store's own, if it keeps one
    times: tuple[Any, ...] = ()  # if it does not


@dataclass(frozen=True)
class Location:
    name: str  # as the user would write it
    filesystem: fsspec.AbstractFileSystem
    path: str  # within the file system

    @classmethod
    def of(cls, name: str | os.PathLike) -> Self:
        name = os.fspath(name)
        scheme = _SCHEME.match(name)
        if scheme is None:
            _check_is_path(name)
            return cls(name, LocalFileSystem(), str(Path(name).absolute()))
        _check_driver(scheme[1])
        try:
            return cls(name, *fsspec.url_to_fs(name))
        except Exception as error:
            raise InvalidInputError(f"cannot open {name}: {first_line(error)}") from error

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, name: str) -> Self:
        return replace(self, name=f"{self.name.rstrip('/')}/{name}", path=f"{self.path.rstrip('/')}/{name}")

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def kind(self) -> str | None:
        """Returns "file", "directory" or "other", or None if nothing is there."""
        with suppress(FileNotFoundError):
            return self._info()["type"]
        return None

    def stamp(self) -> Stamp:
        info = self._info()
        if info["size"] is None:
            raise OSError("the server does not tell its size: download it")
        checksum = next((str(info[name]).strip('"') for name in _CHECKSUMS if info.get(name)), None)
        return Stamp(info["size"], checksum, () if checksum else tuple(info.get(name) for name in _TIMES))

    def sizes(self) -> dict[str, int]:
        """Returns the size of each entry of a folder, by name. There are none if there is no folder."""
        with suppress(FileNotFoundError), self._asking():
            entries = self.filesystem.ls(self.path, detail=True)
            inner = (entry for entry in entries if entry["name"].rstrip("/") != self.path.rstrip("/"))
            return {Path(entry["name"]).name: entry["size"] for entry in inner}
        return {}

    def descendants(self) -> list[str]:
        """Returns the paths of the files in a folder and below it."""
        with self._asking():
            return sorted(self.filesystem.find(self.path))

    def matches(self) -> list[str]:
        """Returns the paths of the files that match this one as a pattern."""
        with self._asking():
            found = self.filesystem.glob(self.path, detail=True)
        return sorted(path for path, info in found.items() if info["type"] != "directory")

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        if self.is_local and start is None:  # fsspec cannot read a pipe
            return Path(self.path).read_bytes()
        with _as_os_error():
            return self.filesystem.cat_file(self.path, start=start, end=stop)

    def create(self, content: bytes) -> bool:
        """Writes a whole file in one step, unless there is one. Returns whether the file now has this content."""
        try:
            self._write(content, exclusive=True)
        except FileExistsError:  # it may be this very write, which the driver sent again when a reply was lost
            return self.read() == content
        return True

    def overwrite(self, content: bytes) -> None:
        """Replaces a whole file in one step."""
        self._write(content, exclusive=False)

    def remove(self) -> None:
        with _as_os_error():
            self.filesystem.rm_file(self.path)

    def _write(self, content: bytes, exclusive: bool) -> None:
        if self.is_local:
            _write_to_disk(Path(self.path), content, exclusive)
            return
        with _as_os_error():
            self.filesystem.pipe_file(self.path, content, mode="create" if exclusive else "overwrite")

    def _info(self) -> dict[str, Any]:
        with self._asking():
            return self.filesystem.info(self.path)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Makes the driver ask the store, and not answer from an earlier listing."""
        with _as_os_error():
            self.filesystem.invalidate_cache(self.path)
            yield


class RangeReader(AbstractBufferedFile):
    """A file that is read by ranges, of `block_size` at least. No connection stays open between them."""

    def __init__(self, location: Location, size: int, block_size: int | None = None) -> None:
        cache = "readahead" if block_size else "none"
        super().__init__(location.filesystem, location.path, block_size=block_size, cache_type=cache, size=size)
        self.location = location

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.location.read(start, end)


def in_parallel(ask: Callable[[Item], Mapped], items: Iterable[Item]) -> Iterator[Mapped]:
    """Maps a function that waits for a store, a few items at a time."""
    items = iter(items)
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        while some := list(islice(items, _REQUESTS_AT_ONCE)):
            yield from pool.map(ask, some)


def cause_of(error: Exception) -> str:
    """Returns the words of a failure, for a message that already names the file."""
    if isinstance(error, FileNotFoundError):
        return "No such file or bucket"
    return getattr(error, "strerror", None) or first_line(error)


def sync_folder(folder: Path) -> None:
    """Writes a folder's entries to the disk, where the file system can, so that no power cut loses a new file."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _check_is_path(name: str) -> None:
    """Refuses what was not meant as a path on the disk."""
    if not name:
        raise InvalidInputError("the name of a file is empty")
    start = re.match(r"(\w+):[/:]", name)
    if start and start[1] in fsspec.available_protocols():
        raise InvalidInputError(
            f"{name} is no plain URL: write {start[1]}:// and a path, as a string. A path on the disk can begin with ./"
        )


def _check_driver(scheme: str) -> None:
    if driver := _DRIVERS.get(scheme):
        with suppress(metadata.PackageNotFoundError):
            if Version(metadata.version(driver)) >= Version(_OLDEST_DRIVER):
                return
        raise InvalidInputError(f"{scheme}:// needs its driver: pip install '{driver}>={_OLDEST_DRIVER}'")


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except (OSError, OptimumTPUError):
        raise
    except Exception as error:  # each driver passes on the errors of its own client
        raise OSError(first_line(error) or type(error).__name__) from error


def _write_to_disk(path: Path, content: bytes, exclusive: bool) -> None:
    """Gives the file its name only when it is whole, as an object store does."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _name_if_free(temporary, path)
        else:
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def _name_if_free(temporary: Path, path: Path) -> None:
    try:
        path.hardlink_to(temporary)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:  # which a mounted bucket does not have
            raise
        if path.exists():
            raise FileExistsError(path) from None
        temporary.rename(path)
