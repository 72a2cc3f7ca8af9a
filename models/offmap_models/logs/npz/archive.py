"""Reading rows from an `.npz` of any size, in bounded memory and without ever unpickling."""

import errno
import hashlib
import io
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, shape_text
from offmap_models.common.threads import THREADS
from offmap_models.logs.episode import Rows, piece_rows, require_small_rows
from offmap_models.logs.temp_arrays import TempArrays, Ticket

MOST_ROWS = 10_000_000
_MOST_ARRAYS = 1000
# Only a constant packs so well.
_HIGHEST_RATIO = 700
_ANY_RATIO_BYTES = 512 << 20
_HEADER_BYTES = 16 << 10
_IN_MEMORY_BYTES = 4 << 20
# For a short episode, opening its file again for each small array would take longer than scoring it.
_KEPT_BYTES = 2 << 10
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    TokenError,
    NotImplementedError,
    RuntimeError,
    SyntaxError,
)


class Header(NamedTuple):
    """An array's shape and type, its order in the file, and where its values begin."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    offset: int

    @property
    def size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * self.dtype.itemsize


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (*_DAMAGE, OSError) as error:
        # A damaged table of contents makes a seek fail.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        what = "is truncated or is not an .npz file" if path.stat().st_size else "is empty"
        raise InputError(f"{path} {what} ({error!s:.200})") from error


def _header(content: bytes) -> Header:
    """From the start of an array's file. NumPy would read a header of any stated length before it refused it."""
    length = int.from_bytes(content[8:10], "little")
    return _parsed(content[: min(12 + length, _HEADER_BYTES) - 2 * (content[6:8] == b"\1\0")])


@lru_cache(maxsize=1024)
def _parsed(header: bytes) -> Header:
    start = io.BytesIO(header)
    first_version = np.lib.format.read_magic(start) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(start)
    if any(length < 0 or isinstance(length, bool) for length in shape):
        raise ValueError("an array has an impossible length")
    return Header(shape, dtype, fortran, start.tell())


def _array(content: bytes) -> Array:
    shape, dtype, fortran, offset = _header(content)
    if dtype.hasobject or offset + math.prod(shape) * dtype.itemsize > len(content):
        raise ValueError("it has changed since it was listed")
    return np.ndarray(shape, dtype, bytearray(content), offset, order="F" if fortran else "C")


class Archive:
    """The table of contents of an `.npz`. `verify` finds damage that would otherwise show once the rows are read."""

    def __init__(self, path: Path, verify: bool = False) -> None:
        self.path = path
        self.headers: dict[str, Header] = {}
        self._kept: dict[str, bytes] = {}
        room = _KEPT_BYTES
        with _opened(path) as archive:
            members = [info for info in archive.infolist() if info.filename[1:].endswith(".npy")]
            self._require_within_limits(members)
            for info in members:
                name = info.filename.removesuffix(".npy")
                with archive.open(info) as member:
                    header = self.headers[name] = _header(start := member.read(_HEADER_BYTES))
                    # The checksum is compared once the end is reached.
                    while verify and member.read(1 << 20):
                        pass
                if len(start) <= room:
                    self._kept[name], room = start, room - len(start)
                if not header.dtype.hasobject and header.offset + header.size > info.file_size:
                    raise ValueError(f'"{name}" is shorter than its shape, {shape_text(header.shape)}')
        checksums = [path.name, *((info.filename, info.CRC) for info in members)]
        self.identity = hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    def _require_within_limits(self, members: list[zipfile.ZipInfo]) -> None:
        if len(members) > _MOST_ARRAYS:
            raise InputError(f"{self.path} has {len(members):,} arrays, and offmap reads at most {_MOST_ARRAYS:,}")
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in members):
            raise InputError(f"{self.path} is not compressed as NumPy compresses")
        unpacked = sum(info.file_size for info in members)
        if unpacked > max(_ANY_RATIO_BYTES, _HIGHEST_RATIO * self.path.stat().st_size):
            raise InputError(
                f"{self.path} would unpack to {unpacked >> 20:,} MB, more than {_HIGHEST_RATIO} times its size"
            )

    def array(self, name: str, most_bytes: int = 8 * MOST_ROWS) -> Array:
        """One whole array."""
        if self.headers[name].dtype.hasobject:
            raise InputError(f'{self.path}: "{name}" is a pickled object, which offmap never opens')
        if self.headers[name].size > most_bytes:
            raise InputError(f'{self.path}: "{name}" takes more than {most_bytes / 1e6:.0f} MB, which is its limit')
        if not self.headers[name].dtype.itemsize:
            raise InputError(f'{self.path}: the values of "{name}" take no bytes')
        if name in self._kept:
            return _array(self._kept[name])
        header = self.headers[name]
        with _opened(self.path) as archive, archive.open(f"{name}.npy") as member:
            if header.size <= _IN_MEMORY_BYTES:
                return _array(member.read(header.offset + header.size))
            return np.lib.format.read_array(member, allow_pickle=False)

    def texts(self, name: str, most_bytes: int) -> list[str]:
        """NumPy does not check that what it reads as text is any."""
        array = self.array(name, most_bytes).ravel()
        encoding = {"<U": "utf-32-le", ">U": "utf-32-be"}.get(array.dtype.str[:2], "utf-8")
        return [array[i : i + 1].tobytes().decode(encoding, "replace").rstrip("\0") for i in range(len(array))]

    def pieces(self, names: Sequence[str], rows: range | Array) -> Iterator[Rows]:
        """These rows of the named arrays, a few at a time."""
        sizes = {name: self.headers[name].size // self.headers[name].shape[0] for name in names}
        for name, size in sizes.items():
            require_small_rows(f'{self.path}: "{name}"', size)
        contents, length = _contents(self, tuple(names)), piece_rows(sum(sizes.values()))
        for low in range(0, len(rows), length):
            yield contents.rows(np.asarray(rows[low : low + length]))


class _Contents:
    """The smallest arrays are decoded. The others are unpacked to disk, because a zip member cannot seek."""

    def __init__(self, archive: Archive, names: tuple[str, ...]) -> None:
        self._headers = archive.headers
        self._arrays: dict[str, Array] = {}
        self._unpacked: dict[str, tuple[TempArrays, Ticket]] = {}
        total, file = 0, None
        for name in sorted(names, key=lambda name: self._headers[name].size):
            header = self._headers[name]
            if (total := total + header.size) <= _IN_MEMORY_BYTES:
                self._arrays[name] = archive.array(name)
                continue
            file = file or TempArrays()
            with _opened(archive.path) as opened, opened.open(f"{name}.npy") as member:
                blocks = iter(partial(member.read, 1 << 20), b"")
                first, *_ = [file.put(np.frombuffer(block, np.uint8)) for block in blocks]
            self._unpacked[name] = file, Ticket(first.offset + header.offset, header.shape, header.dtype)

    def rows(self, rows: Array) -> Rows:
        return {name: array[rows] for name, array in self._arrays.items()} | {
            name: file.take(ticket, rows, "F" if self._headers[name].fortran else "C")
            for name, (file, ticket) in self._unpacked.items()
        }


# The episodes of one file are read one after another, and share one decoding. Each thread is in a file of its own.
_contents = lru_cache(maxsize=2 * THREADS)(_Contents)
