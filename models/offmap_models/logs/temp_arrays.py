"""Arrays kept on disk, for formats that cannot be read a few rows at a time.

The files have no names, so nothing is left behind however the process ends.
"""

import math
import os
import tempfile
import threading
import weakref
from typing import Any, Literal, NamedTuple

import numpy as np

from offmap.spaces import Array


class Ticket(NamedTuple):
    """Where in the file an array is."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TempArrays:
    """One temporary file, in which arrays follow one another with nothing between them."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
        # Several threads read episodes, and each use of the file seeks.
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, array: Array) -> Ticket:
        with self._lock:
            ticket = Ticket(self._file.seek(0, os.SEEK_END), array.shape, array.dtype)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return ticket

    def get(self, ticket: Ticket) -> Array:
        with self._lock:
            self._file.seek(ticket.offset)
            content = self._file.read(math.prod(ticket.shape) * ticket.dtype.itemsize)
        return np.frombuffer(content, ticket.dtype).reshape(ticket.shape)

    def take(self, ticket: Ticket, rows: Array | slice, order: Literal["C", "F"] = "C") -> Array:
        """Some rows of an array that is too large to `get`."""
        with self._lock:
            self._file.flush()
            whole = np.memmap(self._file, ticket.dtype, "r", ticket.offset, ticket.shape, order)
        return np.array(whole[rows])
