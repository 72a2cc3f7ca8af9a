"""Scores steps on one thread. Those that arrive while it is busy form the next batch; none waits for others.

A lone step of a quick model is scored on the event loop itself, because waking two threads would take as long again.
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
        self._lone: Job | None = None
        self._quick: WeakKeyDictionary[Detector, bool] = WeakKeyDictionary()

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
        job = Job(position, data, model, time.perf_counter(), future)
        if self.depth == 1 and self._quick.get(position.detector):
            # Steps that came in at the same time are submitted before this runs.
            self._lone = job
            self._loop.call_soon(self._score_lone)
            return future
        if self._lone:
            self._jobs.put(self._lone)
            self._lone = None
        self._jobs.put(job)
        return future

    def _score_lone(self) -> None:
        if job := self._lone:
            self._lone = None
            self._deliver([job], self._score([job]))

    def _score(self, jobs: list[Job]) -> list[Outcome]:
        started, detector = time.perf_counter(), jobs[0].position.detector
        outcomes = score([(job.position, job.data) for job in jobs])
        if len(jobs) == 1:
            # Any other engine runs a model's own Python, or waits for a device, and might hang.
            safe = detector.scorer.engine.name in ("onnx", "compiled", "none")
            self._quick[detector] = safe and time.perf_counter() - started < _QUICK_SECONDS
        return outcomes

    def _work(self) -> None:
        while True:
            batches: dict[Detector, list[Job]] = {}
            for taken in range(MAX_BATCH):
                if taken and self._jobs.empty():
                    break
                if (job := self._jobs.get()) is None:
                    return
                batches.setdefault(job.position.detector, []).append(job)
            for jobs in batches.values():
                self._loop.call_soon_threadsafe(self._deliver, jobs, self._score(jobs))

    def _deliver(self, jobs: list[Job], outcomes: list[Outcome]) -> None:
        self.depth -= len(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            if not job.future.cancelled():
                job.future.set_result(outcome)
        self._on_batch(jobs[0].model, jobs[0].position.detector.names, jobs[0].queued, outcomes)
