"""An input file's bytes: only those that it held when the job looked at it, and unpacked."""

import bz2
import gzip
import hashlib
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

import pyarrow

from optimum_tpu.batch.readers.decoding import decoded
from optimum_tpu.batch.storage import Location, RangeReader, Stamp
from optimum_tpu.errors import InvalidInputError

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {  # by the pattern of a file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd": partial(pyarrow.CompressedInputStream, compression="zstd"),
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_BLOCK_BYTES = 2**20
_REMOTE_BLOCK_BYTES = 2**23  # a request takes tens of milliseconds, however small it is
_GLANCE_BYTES = 2**16


@dataclass(frozen=True)
class Source:
    location: Location
    stamp: Stamp

    @property
    def block_size(self) -> int:
        return _BLOCK_BYTES if self.location.is_local else _REMOTE_BLOCK_BYTES

    def open_ranges(self) -> Any:
        """Opens the file for a reader that knows which bytes it needs."""
        return _CheckedReader(self, None)

    @contextmanager
    def open(self, glance: bool = False) -> Iterator[io.BufferedReader]:
        """Opens the file to be read in order, unpacked. For a `glance` at its beginning, little is read ahead."""
        packed: Any = _CheckedReader(self, _GLANCE_BYTES if glance else self.block_size)
        with io.BufferedReader(packed) as file:
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, file.peek())), None)
            yield io.BufferedReader(unpack(file)) if unpack else file

    @contextmanager
    def open_text(self, encoding: str | None, glance: bool = False) -> Iterator[TextIO]:
        with self.open(glance) as file, decoded(file, encoding) as text:
            yield text

    def sha256(self) -> str:
        with _CheckedReader(self, self.block_size) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def check_unchanged(self) -> None:
        if self.location.stamp() != self.stamp:
            way_out = "run the job again once it has its old contents, or start a new output"
            raise InvalidInputError(f"{self.location} changed while the job ran: {way_out}")


class _CheckedReader(RangeReader):
    """Checks the file after each read and before the bytes are used, so that no row comes from other contents."""

    def __init__(self, source: Source, block_size: int | None) -> None:
        super().__init__(source.location, source.stamp.size, block_size)
        self._source = source

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            return super()._fetch_range(start, end)
        finally:
            self._source.check_unchanged()
