"""Scores steps on one thread. Those that arrive while it is busy form the next batch; none waits for others.

Steps that take little time are scored on the event loop itself, because the switch of threads would take as long again.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from offmap_models.monitoring.agent_state import AgentState, Outcome, score
from offmap_service.errors import Unavailable

if TYPE_CHECKING:
    from offmap_models.monitoring.detector import Detector

# Beyond this, a step costs no less and the batch's first steps wait longer.
MAX_BATCH = 64
_QUICK_SECONDS = 0.002
"""The longest that a batch may hold up the event loop."""
# Any other engine runs a model's own Python, or waits for a device.
_NEVER_HANG = ("onnx", "compiled", "none")


class Job(NamedTuple):
    position: AgentState
    data: bytes
    model: str
    queued: float
    future: asyncio.Future[Outcome]


class Batcher:
    def __init__(self, max_queue: int, on_batch: Callable[[str, Sequence[str], float, list[Outcome]], None]) -> None:
        self.depth = 0
        self._max_queue = max_queue
        self._on_batch = on_batch
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._quick: list[Job] = []
        """To be scored on the event loop. There are none while the thread has work."""
        self._quick_seconds = 0.0
        self._seconds: WeakKeyDictionary[Detector, float] = WeakKeyDictionary()
        """What each step of the latest batch took."""

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._work, name="offmap-scoring", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def submit(self, position: AgentState, data: bytes, model: str) -> asyncio.Future[Outcome]:
        if self.depth >= self._max_queue:
            raise Unavailable(f"the service is overloaded: {self.depth} steps are waiting to be scored")
        self.depth += 1
        future: asyncio.Future[Outcome] = self._loop.create_future()
        job, seconds = Job(position, data, model, time.perf_counter(), future), self._seconds.get(position.detector)
        if seconds is not None and self.depth == len(self._quick) + 1:
            self._quick_seconds += seconds
            if self._quick_seconds < _QUICK_SECONDS * max(1, self.depth / MAX_BATCH):
                if not self._quick:
                    # Steps that came in at the same time are submitted before this runs.
                    self._loop.call_soon(self._score_quick)
                self._quick.append(job)
                return future
        for each in (*self._take_quick(), job):
            self._jobs.put(each)
        return future

    def _take_quick(self) -> list[Job]:
        jobs, self._quick, self._quick_seconds = self._quick, [], 0.0
        return jobs

    def _score_quick(self) -> None:
        for jobs in _batches(self._take_quick()):
            self._deliver(jobs, self._score(jobs))

    def _score(self, jobs: list[Job]) -> list[Outcome]:
        used, started, detector = time.thread_time(), time.perf_counter(), jobs[0].position.detector
        outcomes = score([(job.position, job.data) for job in jobs])
        if detector.scorer.engine.name in _NEVER_HANG:
            # The thread's own time leaves out its waits for the interpreter's lock, but some systems count it in ticks.
            self._seconds[detector] = (time.thread_time() - used or time.perf_counter() - started) / len(jobs)
        return outcomes

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            taken = [job]
            while len(taken) < MAX_BATCH and not self._jobs.empty():
                if (job := self._jobs.get()) is None:
                    return
                taken.append(job)
            for jobs in _batches(taken):
                self._loop.call_soon_threadsafe(self._deliver, jobs, self._score(jobs))

    def _deliver(self, jobs: list[Job], outcomes: list[Outcome]) -> None:
        self.depth -= len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if not job.future.cancelled():
                job.future.set_result(outcome)
        self._on_batch(jobs[0].model, jobs[0].position.detector.names, jobs[0].queued, outcomes)


def _batches(jobs: list[Job]) -> list[list[Job]]:
    by_detector: dict[Detector, list[Job]] = {}
    for job in jobs:
        by_detector.setdefault(job.position.detector, []).append(job)
    return [each[i : i + MAX_BATCH] for each in by_detector.values() for i in range(0, len(each), MAX_BATCH)]
