"""Raising, confirming and clearing halts, and keeping their evidence."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

from offmap.errors import InputError
from offmap.protocol.halt import FLEET, Halt
from offmap.protocol.messages import MAX_CLAIMS, Claim, Excerpt
from offmap_models.monitoring.agent_state import check_excerpt
from offmap_service.agents.registry import AgentRegistry
from offmap_service.agents.session import Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts import evidence
from offmap_service.metrics import Metrics
from offmap_service.models.served_models import LoadedModel
from offmap_service.settings import Settings
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores import events
from offmap_service.tasks import Tasks

log = logging.getLogger("offmap")

# Well inside a client's default deadline, and far longer than a healthy disk takes.
_DURABLE_SECONDS = 0.5
_UNSAVED_EVIDENCE_BYTES = 128 << 20
_EVIDENCE_ATTEMPTS = 30
_EVIDENCE_DELAY_SECONDS = 2.0


class HaltManager:
    def __init__(self, settings: Settings, store_sync: StoreSync, registry: AgentRegistry, metrics: Metrics) -> None:
        self._settings = settings
        self._store_sync = store_sync
        self._active_halts = store_sync.active_halts
        self._registry = registry
        self._metrics = metrics
        self.saving = Tasks()
        self._unsaved_bytes = 0
        self._evidence_thread = ThreadPoolExecutor(1, "offmap-evidence")

    def raise_halt(self, halt: Halt) -> None:
        self._store_sync.record(events.raised(halt))
        self._metrics.halts.labels(halt.cause, halt.model or "").inc()
        log.warning("halt %s (%s) of %r by %r: %r", halt.id, halt.cause, halt.agent, halt.by, halt.reason)

    async def raise_durably(self, halt: Halt) -> None:
        """Raise it and, if the store is on this machine, see it written before the agent hears of it."""
        self.raise_halt(halt)
        if self._store_sync.store.local:
            await self._store_sync.flush(_DURABLE_SECONDS)

    def accept_claim(self, session: Session, claim: Claim) -> None:
        """Make sure that the client's halt is in force, unless an operator has cleared it."""
        known, halt_id = self._active_halts.get(claim.id), claim.id
        if known is not None and known.agent in (session.agent, FLEET):
            return
        if known is not None or claim.fleet:
            # An agent can halt only itself, whatever it remembers.
            halt_id = hashlib.sha256(f"{claim.id} {session.agent}".encode()).hexdigest()[:16]
        if self._active_halts.get(halt_id) is None and len(self._active_halts.standing(session.agent)) < MAX_CLAIMS:
            halt = Halt(
                id=halt_id,
                agent=session.agent,
                cause=claim.cause,
                reason=claim.reason,
                by=session.agent,
                time=claim.time,
                step=claim.step,
                model=session.served.name,
                labels=session.labels,
            )
            self.raise_halt(halt)

    def confirm(self, halt: Halt, agent: str | None) -> None:
        """Note that `agent` has stopped. A fleet halt waits for every agent here, unless none is named."""
        if session := self._registry.sessions.get(agent or halt.agent):
            session.confirmed.add(halt.id)
        if halt.confirmed or (halt.agent == FLEET and agent and self.still_moving(halt)):
            return
        self._store_sync.record(events.confirmed(halt, agent or halt.agent))

    def still_moving(self, halt: Halt) -> int:
        """How many live agents on this replica have not confirmed the fleet halt."""
        silent = self._settings.silent_seconds
        return sum(
            halt.id not in session.confirmed and (session.peer is not None or session.idle_seconds < silent)
            for session in self._registry.sessions.values()
        )

    def shown(self, halt: Halt) -> Halt:
        """A fleet halt that another replica has confirmed is unconfirmed while agents here have not."""
        if halt.agent == FLEET and halt.active and halt.confirmed and self.still_moving(halt):
            return replace(halt, confirmed=False, confirmed_time=None)
        return halt

    async def find(self, halt_id: str) -> Halt:
        if (halt := await self._store_sync.find(halt_id)) is None:
            raise Refused(404, f"there is no halt {halt_id!r}")
        return halt

    async def clear(
        self, ids: Sequence[str], by: str, reason: str, outcome: Literal["real", "false"] | None
    ) -> list[Halt]:
        halts = [await self.find(halt_id) for halt_id in dict.fromkeys(ids)]
        if active := [halt for halt in halts if halt.active]:
            await self._store_sync.commit([events.cleared(halt, by, reason, outcome) for halt in active])
        for halt in active:
            log.info("halt %s of %r cleared by %r: %r", halt.id, halt.agent, by, reason)
        return [await self.find(halt.id) for halt in halts]

    async def evidence(self, halt: Halt) -> bytes:
        # The client sends it only after `on_halt`, so whoever reacts to the halt at once is early.
        deadline = halt.time + _EVIDENCE_DELAY_SECONDS
        while (data := await self._store_sync.ask(lambda: self._store_sync.store.evidence(halt.id))) is None:
            if halt.evidence:
                raise Refused(404, f"the evidence for halt {halt.id} has made room for newer evidence")
            if not halt.time <= time.time() < deadline or halt.cause == "operator":
                raise Refused(404, f"halt {halt.id} has no evidence")
            await asyncio.sleep(0.05)
        return data

    def keep_evidence(self, session: Session, halt: Halt, excerpt: Excerpt) -> None:
        """Store it in the background, once."""
        cap = int(self._settings.evidence_mb * 2**20)
        if halt.agent != session.agent or halt.evidence or halt.id in session.evidenced or not cap:
            return
        check_excerpt(session.version.detector(excerpt.source), excerpt)
        if not excerpt.steps:
            raise InputError("evidence needs at least one step")
        session.evidenced.add(halt.id)
        size = sum(map(len, excerpt.steps))
        if self._unsaved_bytes + size > _UNSAVED_EVIDENCE_BYTES:
            self._lose_evidence(halt, "too much is waiting to be written")
            return
        self._unsaved_bytes += size
        self.saving.spawn(self._save(halt, excerpt, session.version, size, cap))

    async def _save(self, halt: Halt, excerpt: Excerpt, version: LoadedModel, size: int, cap: int) -> None:
        loop, thread, store_sync = asyncio.get_running_loop(), self._evidence_thread, self._store_sync
        try:
            data = await loop.run_in_executor(thread, evidence.encode, halt, excerpt, version)
            problem = "it is larger than --evidence-mb"
            for _ in range(_EVIDENCE_ATTEMPTS if len(data) <= cap else 0):
                try:
                    if down := store_sync.read_problem:
                        raise Unavailable(down)
                    await loop.run_in_executor(thread, store_sync.store.put_evidence, halt.id, data, cap)
                    store_sync.record(events.Event(kind="evidence", by=halt.agent, halt=replace(halt, evidence=True)))
                    return
                except Unavailable as error:
                    problem = str(error)
                    await asyncio.sleep(2)
            self._lose_evidence(halt, problem)
        finally:
            self._unsaved_bytes -= size

    def _lose_evidence(self, halt: Halt, why: str) -> None:
        self._metrics.lost_evidence.inc()
        log.warning("the evidence for halt %s is lost: %s", halt.id, why)
