"""Stores halts' evidence in the background, and reads it back."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from offmap.errors import InputError
from offmap.protocol.halt import HOLDING, Halt
from offmap.protocol.messages import Excerpt
from offmap_models.monitoring.agent_state import check_excerpt
from offmap_service.agents.session import Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts import evidence
from offmap_service.metrics import Metrics
from offmap_service.models.served_models import LoadedModel
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores.events import Event
from offmap_service.tasks import Tasks

log = logging.getLogger("offmap")

_UNSAVED_BYTES = 128 << 20
_ATTEMPTS = 30
_ARRIVAL_SECONDS = 2.0
_REPORT_ARRIVAL_SECONDS = 10.0
"""A report's evidence comes in small parts, between the steps of an agent that still moves."""


class EvidenceKeeper:
    def __init__(self, store_sync: StoreSync, metrics: Metrics, megabytes: float) -> None:
        self.saving = Tasks()
        self._store_sync = store_sync
        self._metrics = metrics
        self._cap = int(megabytes * 2**20)
        self._unsaved_bytes = 0
        self._thread = ThreadPoolExecutor(1, "offmap-evidence")

    async def read(self, halt: Halt) -> bytes:
        # The client sends it only after `on_halt`, so whoever reacts to the halt at once is early.
        deadline = halt.time + (_ARRIVAL_SECONDS if halt.kind in HOLDING else _REPORT_ARRIVAL_SECONDS)
        while (data := await self._store_sync.ask(self._store_sync.store.evidence, halt.id)) is None:
            if halt.evidence:
                raise Refused(404, f"the evidence for halt {halt.id} was deleted; raise --evidence-mb to keep more")
            if not halt.time <= time.time() < deadline or (halt.cause == "operator" and halt.kind in HOLDING):
                raise Refused(404, f"halt {halt.id} has no evidence")
            await asyncio.sleep(0.05)
        return data

    def keep(self, session: Session, halt: Halt, excerpt: Excerpt) -> None:
        """Only the first evidence for a halt is kept."""
        if halt.agent != session.agent or halt.evidence or halt.id in session.evidenced or not self._cap:
            return
        check_excerpt(session.version.detector(excerpt.source), excerpt)
        if not excerpt.steps:
            raise InputError("evidence needs at least one step")
        if halt.active:
            session.evidenced.add(halt.id)
        self.save(halt, excerpt, session.version)

    def save(self, halt: Halt, excerpt: Excerpt, version: LoadedModel) -> None:
        size = sum(map(len, excerpt.steps))
        if self._unsaved_bytes + size > _UNSAVED_BYTES:
            self._lose(halt, "too much is waiting to be written")
            return
        self._unsaved_bytes += size
        self.saving.spawn(self._save(halt, excerpt, version, size))

    async def _save(self, halt: Halt, excerpt: Excerpt, version: LoadedModel, size: int) -> None:
        loop, sync = asyncio.get_running_loop(), self._store_sync
        try:
            data = await loop.run_in_executor(self._thread, evidence.encode, halt, excerpt, version)
            problem = "it is larger than --evidence-mb"
            for _ in range(_ATTEMPTS if len(data) <= self._cap else 0):
                try:
                    # The store ranks evidence by its halt, which it must therefore have.
                    if sync.read_problem or not await sync.flush(_ARRIVAL_SECONDS):
                        raise Unavailable(sync.read_problem or sync.write_problem or "the store does not answer")
                    await loop.run_in_executor(self._thread, sync.store.put_evidence, halt.id, data, self._cap)
                    sync.record(Event(kind="evidence", by=halt.agent, halt=replace(halt, evidence=True)))
                    return
                except Unavailable as error:
                    problem = str(error)
                    await asyncio.sleep(2)
            self._lose(halt, problem)
        except InputError as error:
            self._lose(halt, str(error))
        finally:
            self._unsaved_bytes -= size

    def _lose(self, halt: Halt, why: str) -> None:
        self._metrics.lost_evidence.inc()
        log.warning("the evidence for halt %s is lost: %s", halt.id, why)
