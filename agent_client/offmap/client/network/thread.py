"""The one background thread that owns all of a process's connections.

An agent's thread only hands over work, so no stuck socket or name lookup can keep it past its deadline.
"""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# Bytes that wait in a socket reach the task that reads them within this many turns of the event loop.
_TURNS_TO_READ = 8


class NetworkThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._calls: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False
        self._batching = threading.local()
        self.read_at = 0.0
        """All that had reached the sockets by this time has been handled."""
        threading.Thread(target=self._loop.run_forever, name="offmap", daemon=True).start()

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls run in the order in which they were made."""
        self._calls.append((function, arguments))
        if not getattr(self._batching, "on", False):
            self._wake()

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Holds this thread's calls back, so that they run together."""
        self._batching.on = True
        try:
            yield
        finally:
            self._batching.on = False
            self._wake()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def read_sockets(self) -> None:
        started = time.monotonic()
        for _ in range(_TURNS_TO_READ):
            await asyncio.sleep(0)
        self.read_at = started

    def _wake(self) -> None:
        if not self._woken:
            try:
                self._woken = True
                self._loop.call_soon_threadsafe(self._run_calls)
            except BaseException:  # Ctrl-C
                self._woken = False
                raise

    def _run_calls(self) -> None:
        self._woken = False
        try:
            while self._calls:
                function, arguments = self._calls.popleft()
                function(*arguments)
        finally:
            if self._calls:
                self._wake()


# By process id, because a forked child inherits neither the thread nor a usable lock.
_starting: dict[int, threading.Lock] = {}
_threads: dict[int, NetworkThread] = {}


def network_thread() -> NetworkThread:
    process = os.getpid()
    with _starting.setdefault(process, threading.Lock()):
        if process not in _threads:
            _threads[process] = NetworkThread()
        return _threads[process]
