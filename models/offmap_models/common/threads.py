"""Work on logs that is spread over the cores. Decoders, networks and NumPy's larger operations release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from threadpoolctl import threadpool_limits

from offmap_models.common.progress import tracked

Item = TypeVar("Item")
Result = TypeVar("Result")
# Each holds episodes in memory, and more would mostly wait for the GIL.
THREADS = min(os.cpu_count() or 1, 4)
_own = threading.local()


def threaded(work: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    """The results, in order."""
    unwanted = threading.Event()
    pool = ThreadPoolExecutor(THREADS, initializer=lambda: setattr(_own, "unwanted", unwanted))
    # BLAS's own threads would spin on the cores that these need.
    with threadpool_limits(1, "blas"):
        try:
            return list(tracked(pool.map(work, items), description, len(items)))
        finally:
            unwanted.set()
            pool.shutdown(cancel_futures=True)


def ahead(work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Iterator[Result]:
    """Like `map`, while one other thread works on the next `count` items."""
    with ThreadPoolExecutor(1) as pool:
        futures = (pool.submit(work, item) for item in items)
        waiting = deque(islice(futures, count))
        while waiting:
            waiting.extend(islice(futures, 1))
            yield waiting.popleft().result()


def end_if_unwanted() -> None:
    """Long work calls this, so that an error in another thread, or Ctrl-C, need not wait for it."""
    if hasattr(_own, "unwanted") and _own.unwanted.is_set():
        raise CancelledError
