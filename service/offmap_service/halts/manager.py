"""Raising halts and keeping reports, clearing halts, and marking both."""

import hashlib
import hmac
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from offmap.protocol.halt import FLEET, HOLDING, Halt, Outcome, new_id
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
_MOST_UNWRITTEN = 10_000
# Well inside a client's default deadline, and far longer than a healthy disk takes.
_DURABLE_SECONDS = 0.5


class HaltManager:
    def __init__(self, settings: Settings, store_sync: StoreSync, metrics: Metrics) -> None:
        self.evidence_keeper = EvidenceKeeper(store_sync, metrics, settings.evidence_mb)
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

    def report(self, report: Halt) -> Halt | None:
        """Keep it without holding its agent. While the store is far behind it is dropped, so that halts go first."""
        if len(self._store_sync.outbox) > _MOST_UNWRITTEN:
            self._metrics.lost_evidence.inc()
            return None
        report = replace(report, active=False, cleared_time=report.time)
        self._store_sync.record(replace(events.raised(report), kind="reported"))
        return report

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
            halt = session.new_halt(claim.cause, claim.reason, claim.step, claim.finding)
            self.raise_halt(replace(halt, id=halt_id, by=by, time=claim.time))

    async def find(self, halt_id: str) -> Halt:
        if (halt := await self._store_sync.find(halt_id)) is None:
            raise Refused(404, f"there is no halt {halt_id!r}")
        return halt

    async def clear(self, ids: Sequence[str], by: str, reason: str, outcome: Outcome | None) -> list[Halt]:
        halts = {halt_id: await self.find(halt_id) for halt_id in ids}
        if report := next((halt for halt in halts.values() if halt.kind not in HOLDING), None):
            raise Refused(409, f"{report.id} is a report on {report.agent}, which holds nobody: mark it instead")
        marks = {halt.id: outcome for halt in halts.values()} | dict.fromkeys(_not_meant(halts.values(), by))
        _check_agree(halts.values(), by, marks, others_cleared=False)
        if clears := [events.cleared(halt, by, reason, marks[halt.id]) for halt in halts.values() if halt.active]:
            for halt in await self._store_sync.commit(clears):
                halts[halt.id] = halt
                log.info("halt %s of %r cleared by %r: %r", halt.id, halt.agent, halt.cleared_by, halt.cleared_reason)
            # Somebody may have been quicker, on another replica.
            _check_agree(halts.values(), by, marks, others_cleared=True)
        return list(halts.values())

    async def mark(self, ids: Sequence[str], by: str, reason: str, outcome: Outcome | None) -> list[Halt]:
        """Set or correct the outcome of cleared halts and of reports: of all of them, or of none."""
        halts = {halt_id: await self.find(halt_id) for halt_id in ids}
        changed = [halt for halt in halts.values() if halt.active or halt.outcome != outcome]
        for halt in changed:
            if halt.active:
                raise Refused(409, f"halt {halt.id} of {_whom(halt)} is still in force: mark it when you clear it")
            if len(halt.corrections) >= MAX_CORRECTIONS:
                raise Refused(409, f"a halt's outcome can be corrected at most {MAX_CORRECTIONS} times")
        if corrections := [events.corrected(halt, by, reason, outcome) for halt in changed]:
            halts |= {halt.id: halt for halt in await self._store_sync.commit(corrections)}
        return list(halts.values())


def _not_meant(halts: Collection[Halt], by: str) -> list[str]:
    """One mark for several halts says nothing of those that a person ordered, unless all are the marker's own."""
    if len(halts) == 1 or all(halt.cause == "operator" and halt.by == by for halt in halts):
        return []
    return [halt.id for halt in halts if halt.cause == "operator" and halt.outcome is None]


def _whom(halt: Halt) -> str:
    return "the fleet" if halt.agent == FLEET else halt.agent


def _check_agree(halts: Collection[Halt], by: str, marks: Mapping[str, Outcome | None], others_cleared: bool) -> None:
    """A second clear may repeat the first, but its outcome must not be dropped without a word."""

    def agrees(halt: Halt) -> bool:
        first = halt.corrections[0].previous if halt.corrections else halt.outcome
        return halt.active or marks[halt.id] in (None, halt.outcome) or (by, marks[halt.id]) == (halt.cleared_by, first)

    if disputed := [halt for halt in halts if not agrees(halt)]:
        halt = disputed[0]
        marked = f"marked {halt.outcome}" if halt.outcome else "not marked"
        said = f"the halt of {_whom(halt)} was already cleared by {halt.cleared_by}, and is {marked}."
        advice = f"To change that, correct the outcome of {halt.id}."
        rest = "The other halts were cleared now." if others_cleared else "None of the halts was cleared now."
        fields = "id", "agent", "cleared_by", "cleared_time", "outcome"
        raise Refused(
            409,
            f"{said} {advice} {rest}" if len(halts) > 1 else f"{said} {advice}",
            halts=[{name: getattr(each, name) for name in fields} for each in disputed],
            others_cleared=others_cleared and len(halts) > len(disputed),
        )
