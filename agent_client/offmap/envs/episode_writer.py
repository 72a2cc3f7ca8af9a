"""Writes one episode's rows from a thread of its own, because compression takes longer than a control period."""

import atexit
import os
import signal
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from offmap.files import write_atomically
from offmap.protocol.episode_file import encode
from offmap.spaces import Array

FLUSH_SECONDS = 2.0
_CHUNK_ROWS = 2000
_CHUNK_BYTES = 32 << 20
# A chunk below this size is written again as it grows, so that a long episode does not become thousands of files.
_REWRITE_BYTES = 1 << 20
_SIGTERM_SECONDS = 5.0

_open_writers: set["EpisodeWriter"] = set()


class EpisodeWriter:
    """A row is on disk within `FLUSH_SECONDS`, and before the process exits or dies of SIGTERM."""

    def __init__(self, folder: Path, metadata: Mapping[str, Any], first_rows: list[dict[str, Array]]) -> None:
        self._folder, self._metadata = folder, metadata
        self._episode = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}"
        self._row_bytes = sum(value.nbytes for value in first_rows[0].values())
        self._chunk_rows = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // self._row_bytes))
        self._chunk = 0
        self._rows = first_rows
        """From the start of the open chunk. The caller's thread only appends."""
        self._written = 0
        """How many of them are on disk."""
        self._error: Exception | None = None
        self._process = os.getpid()
        # Unlike a lock, this queue is safe to use from a signal handler.
        self._requests: SimpleQueue[threading.Event | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="offmap-recorder", daemon=True)
        self._thread.start()
        _open_writers.add(self)
        _replace_sigterm_handler(signal.SIG_DFL, _flush_and_terminate)

    def append(self, row: dict[str, Array]) -> None:
        """Raises the error of an earlier write that failed. No row is dropped, and the write is tried again."""
        self._rows.append(row)
        if len(self._rows) >= 2 * self._chunk_rows:
            self._request_flush().wait()
        elif len(self._rows) == self._chunk_rows:
            self._request_flush()
        if error := self._error:
            self._error = None
            raise error

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join()
        self._flush()  # Does nothing unless the thread's last write failed.
        _open_writers.discard(self)
        if not _open_writers:
            _replace_sigterm_handler(_flush_and_terminate, signal.SIG_DFL)

    def _request_flush(self) -> threading.Event:
        self._requests.put(done := threading.Event())
        return done

    def _run(self) -> None:
        while True:
            try:
                request = self._requests.get(timeout=FLUSH_SECONDS)
            except Empty:
                request = threading.Event()
            try:
                self._flush()
            except Exception as error:
                self._error = error
            if request is None:
                return
            request.set()

    def _flush(self) -> None:
        left = len(self._rows)
        while left > self._written:
            rows = self._rows[: min(left, self._chunk_rows)]
            self._write(rows)
            self._written = len(rows)
            if len(rows) == self._chunk_rows or len(rows) * self._row_bytes > _REWRITE_BYTES:
                del self._rows[: len(rows)]
                self._chunk, self._written, left = self._chunk + 1, 0, left - len(rows)

    def _write(self, rows: list[dict[str, Array]]) -> None:
        arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        arrays["is_first"] = (np.arange(len(rows)) == 0) & (self._chunk == 0)
        metadata = {"episode": self._episode, "chunk": self._chunk, **self._metadata}
        write_atomically(self._folder / f"{self._episode}-{self._chunk:05}.npz", encode(arrays, metadata))


def _own_writers() -> list[EpisodeWriter]:
    """A forked child inherits its parent's writers, but not their threads."""
    return [writer for writer in list(_open_writers) if writer._process == os.getpid()]


@atexit.register
def _close_all() -> None:
    for writer in _own_writers():
        writer.close()


def _flush_and_terminate(number: int, _: object) -> None:
    for done in [writer._request_flush() for writer in _own_writers() if writer._thread.is_alive()]:
        done.wait(_SIGTERM_SECONDS)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _replace_sigterm_handler(old: Any, new: Any) -> None:
    """Leaves a handler of the program's own in place."""
    with suppress(ValueError):  # Only the main thread may set one.
        if signal.getsignal(signal.SIGTERM) == old:
            signal.signal(signal.SIGTERM, new)
