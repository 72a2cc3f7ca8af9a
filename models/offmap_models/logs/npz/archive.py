"""Reading rows from an `.npz` of any size, without ever unpickling."""

import hashlib
import math
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.logs.episode import Rows, piece_rows

_IN_MEMORY_BYTES = 4 << 20
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    TokenError,
    NotImplementedError,
    RuntimeError,
)


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _DAMAGE as error:
        raise InputError(f"{path} is truncated or is not an .npz file ({error})") from error


def _header(member: IO[bytes]) -> Header:
    first_version = np.lib.format.read_magic(member) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(member)
    return Header(shape, dtype)


class Archive:
    """The table of contents of an `.npz`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.headers: dict[str, Header] = {}
        with _opened(path) as archive:
            members = [info for info in archive.infolist() if info.filename.endswith(".npy")]
            for info in members:
                with archive.open(info) as member:
                    header = _header(member)
                if not header.dtype.hasobject and _bytes(header) > info.file_size:
                    raise ValueError(f"{info.filename} is shorter than its header says")
                self.headers[info.filename.removesuffix(".npy")] = header
        checksums = [path.name, *((info.filename, info.CRC) for info in members)]
        self.identity = hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    def array(self, name: str) -> Array:
        """One whole array."""
        if self.headers[name].dtype.hasobject:
            raise InputError(f'{self.path}: "{name}" is a pickled object, which offmap never opens')
        with _opened(self.path) as archive, archive.open(f"{name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    def pieces(self, names: Sequence[str], start: int, stop: int) -> Iterator[Rows]:
        """Rows `start` to `stop` of the named arrays, a few megabytes at a time."""
        contents = _contents(self, tuple(names))
        row_bytes = sum(_bytes(self.headers[name]) // self.headers[name].shape[0] for name in names)
        length = piece_rows(row_bytes)
        for low in range(start, stop, length):
            yield contents.rows(low, min(low + length, stop))


def _bytes(header: Header) -> int:
    return math.prod(header.shape) * header.dtype.itemsize


class _Contents:
    """Small arrays are decoded. Large ones are unpacked to disk, because a zip member cannot seek."""

    def __init__(self, archive: Archive, names: tuple[str, ...]) -> None:
        large = [name for name in names if _bytes(archive.headers[name]) > _IN_MEMORY_BYTES]
        self._arrays = {name: archive.array(name) for name in names if name not in large}
        self._files: dict[str, Path] = {}
        if not large:
            return
        folder = Path(tempfile.mkdtemp(prefix="offmap-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with _opened(archive.path) as opened:
            for index, name in enumerate(large):
                self._files[name] = folder / f"{index}.npy"
                with opened.open(f"{name}.npy") as member, self._files[name].open("wb") as file:
                    shutil.copyfileobj(member, file)

    def rows(self, start: int, stop: int) -> Rows:
        mapped = {name: np.load(path, mmap_mode="r") for name, path in self._files.items()}
        return {name: np.array(array[start:stop]) for name, array in (self._arrays | mapped).items()}


# The episodes of one file are read one after another, and share one decoding.
_contents = lru_cache(maxsize=2)(_Contents)
