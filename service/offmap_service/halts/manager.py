"""Raising halts, clearing them, and correcting their outcomes."""

import hashlib
import hmac
import logging
import time
from collections.abc import Sequence

from offmap.protocol.halt import FLEET, Halt, Outcome, new_id
from offmap.protocol.messages import MAX_CLAIMS, Claim
from offmap_service.agents.session import Session
from offmap_service.errors import Refused
from offmap_service.halts.evidence_keeper import EvidenceKeeper
from offmap_service.metrics import Metrics
from offmap_service.settings import Settings
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores import events

log = logging.getLogger("offmap")

MAX_CORRECTIONS = 100
# Well inside a client's default deadline, and far longer than a healthy disk takes.
_DURABLE_SECONDS = 0.5


class HaltManager:
    def __init__(self, settings: Settings, store_sync: StoreSync, metrics: Metrics) -> None:
        self.evidence_keeper = EvidenceKeeper(store_sync, metrics, settings.evidence_mb)
        self.evidence = self.evidence_keeper.read
        self._store_sync = store_sync
        self._active_halts = store_sync.active_halts
        self._metrics = metrics
        self._secret = settings.operator_token.get_secret_value().strip() if settings.operator_token else ""

    def fleet_halt_id(self, start: str | None = None) -> str:
        """Its second half is a signature, so an agent can bring back a lost fleet halt but cannot make one up."""
        start = start or new_id()
        return start + hmac.new(self._secret.encode(), f"fleet halt {start}".encode(), "sha256").hexdigest()[:16]

    def raise_halt(self, halt: Halt) -> None:
        self._store_sync.record(events.raised(halt))
        self._metrics.halts.labels(halt.cause, halt.model or "").inc()
        log.warning("halt %s (%s) of %r by %r: %r", halt.id, halt.cause, halt.agent, halt.by, halt.reason)

    async def raise_durably(self, halt: Halt) -> None:
        self.raise_halt(halt)
        await self.await_disk()

    async def await_disk(self) -> None:
        """If the store is on this machine, see halts written before an agent hears of them."""
        if self._store_sync.store.local:
            await self._store_sync.flush(_DURABLE_SECONDS)

    def accept_claim(self, session: Session, claim: Claim) -> None:
        """Make sure that the client's halt is in force, unless an operator has cleared it."""
        known, halt_id, by = self._active_halts.get(claim.id), claim.id, claim.by or session.agent
        if known is not None and known.agent in (session.agent, FLEET):
            return
        if known is None and claim.fleet and hmac.compare_digest(claim.id, self.fleet_halt_id(claim.id[:16])):
            self.raise_halt(
                Halt(id=claim.id, agent=FLEET, cause="operator", reason=claim.reason, by=by, time=claim.time)
            )
            return
        if known is not None or claim.fleet:
            # Otherwise an agent can halt only itself, whatever it remembers.
            halt_id = hashlib.sha256(f"{claim.id} {session.agent}".encode()).hexdigest()[:16]
        if self._active_halts.get(halt_id) is None and len(self._active_halts.ids_of(session.agent)) < MAX_CLAIMS:
            halt = Halt(
                id=halt_id,
                agent=session.agent,
                cause=claim.cause,
                reason=claim.reason,
                finding=claim.finding,
                by=by,
                time=claim.time,
                step=claim.step,
                model=session.served.name,
                labels=session.labels,
            )
            self.raise_halt(halt)

    async def find(self, halt_id: str) -> Halt:
        if (halt := await self._store_sync.find(halt_id)) is None:
            raise Refused(404, f"there is no halt {halt_id!r}")
        return halt

    async def clear(self, ids: Sequence[str], by: str, reason: str, outcome: Outcome | None) -> list[Halt]:
        halts = {halt_id: await self.find(halt_id) for halt_id in ids}
        for halt in halts.values():
            _check_agrees(halt, by, outcome)
        if clears := [events.cleared(halt, by, reason, outcome) for halt in halts.values() if halt.active]:
            for halt in await self._store_sync.commit(clears):
                _check_agrees(halt, by, outcome)  # Somebody may have been quicker, on another replica.
                halts[halt.id] = halt
                log.info("halt %s of %r cleared by %r: %r", halt.id, halt.agent, halt.cleared_by, halt.cleared_reason)
        return list(halts.values())

    async def correct(self, halt_id: str, by: str, reason: str, outcome: Outcome | None) -> Halt:
        halt = await self.find(halt_id)
        if halt.active:
            raise Refused(409, f"halt {halt.id} is still in force: give its outcome when you clear it")
        if halt.outcome == outcome:
            return halt
        if len(halt.corrections) >= MAX_CORRECTIONS:
            raise Refused(409, f"a halt's outcome can be corrected at most {MAX_CORRECTIONS} times")
        return (await self._store_sync.commit([events.corrected(halt, by, reason, outcome)]))[0]


def _check_agrees(halt: Halt, by: str, outcome: Outcome | None) -> None:
    """A second clear may repeat the first, but its outcome must not be dropped without a word."""
    first = halt.corrections[0].previous if halt.corrections else halt.outcome
    if halt.active or outcome in (None, halt.outcome) or (by, outcome) == (halt.cleared_by, first):
        return
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(halt.cleared_time))
    marked = f"marked {halt.outcome}" if halt.outcome else "not marked"
    raise Refused(
        409, f"halt {halt.id} was already cleared by {halt.cleared_by} at {when}, and is {marked}: correct its outcome"
    )
