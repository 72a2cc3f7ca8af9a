"""Arrays parked on disk, for formats that cannot be read a few rows at a time."""

import math
import os
import tempfile
import weakref
from typing import Any, NamedTuple

import numpy as np

from offmap.spaces import Array


class Ticket(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TempArrays:
    """An unnamed temporary file, which goes when the spool does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)

    def put(self, array: Array) -> Ticket:
        ticket = Ticket(self._file.seek(0, os.SEEK_END), array.shape, array.dtype)
        self._file.write(array.tobytes())
        return ticket

    def get(self, ticket: Ticket) -> Array:
        self._file.seek(ticket.offset)
        content = self._file.read(math.prod(ticket.shape) * ticket.dtype.itemsize)
        return np.frombuffer(content, ticket.dtype).reshape(ticket.shape)
