"""A halt as the API shows it: the stored record, and how things stand around it now."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from offmap.protocol.halt import FLEET, Cause, Halt, Kind
from offmap_service.agents.fleet import FleetState, Presence
from offmap_service.errors import Unavailable
from offmap_service.halts.confirmations import Confirmations
from offmap_service.state.store_sync import StoreSync

_MOST_HOLDERS = 20


@dataclass(frozen=True)
class OtherHalt:
    id: str
    agent: str
    cause: Cause
    reason: str
    by: str
    kind: Kind


@dataclass(frozen=True, kw_only=True)
class HaltView(Halt):
    """`held_by` has up to 20 other active halts that hold its agent. `presence` is null for a fleet halt."""

    unconfirmed: list[str]
    stopped: list[str]
    presence: Presence | None
    held_by: list[OtherHalt]
    held_by_count: int
    evidence_deleted: bool


class HaltViews:
    def __init__(self, store_sync: StoreSync, fleet: FleetState, confirmations: Confirmations) -> None:
        self._store_sync = store_sync
        self._active_halts = store_sync.active_halts
        self._fleet = fleet
        self._confirmations = confirmations

    async def of_ids(self, ids: Sequence[str]) -> list[dict[str, Any]]:
        """In the same order, without those that the store has forgotten."""
        halts = {id_: halt for id_ in ids if (halt := self._active_halts.get(id_))}
        if missing := [id_ for id_ in ids if id_ not in halts]:
            halts |= {halt.id: halt for halt in await self._store_sync.ask(self._store_sync.store.halts, missing)}
        return await self.describe([halts[id_] for id_ in ids if id_ in halts])

    async def of(self, halt: Halt) -> dict[str, Any]:
        return (await self.describe([halt]))[0]

    async def describe(self, halts: Sequence[Halt]) -> list[dict[str, Any]]:
        """The fields of `HaltView` for each."""
        deleted: set[str] = set()
        if ids := [halt.id for halt in halts if halt.evidence]:
            with suppress(Unavailable):
                deleted = set(ids) - await self._store_sync.ask(self._store_sync.store.with_evidence, ids)
        return [self._describe(halt, halt.id in deleted) for halt in halts]

    def _describe(self, halt: Halt, evidence_deleted: bool) -> dict[str, Any]:
        unconfirmed, stopped = self._confirmations.of(halt)
        others, count = self._others(halt)
        return vars(self._confirmations.shown(halt, unconfirmed)) | {
            "unconfirmed": unconfirmed,
            "stopped": stopped,
            "presence": None if halt.agent == FLEET else self._fleet.presence(self._fleet.records.get(halt.agent)),
            "held_by": [OtherHalt(each.id, each.agent, each.cause, each.reason, each.by, each.kind) for each in others],
            "held_by_count": count,
            "evidence": halt.evidence and not evidence_deleted,
            "evidence_deleted": evidence_deleted,
        }

    def _others(self, halt: Halt) -> tuple[list[Halt], int]:
        active = self._active_halts.active
        if halt.agent == FLEET:
            singles = (each for each in active.values() if each.agent != FLEET)
            halts, count = chain(self._active_halts.of_fleet(), singles), len(active)
        else:
            ids = self._active_halts.ids_of(FLEET), self._active_halts.ids_of(halt.agent)
            halts, count = chain(*(map(active.__getitem__, each) for each in ids)), sum(map(len, ids))
        others = (each for each in halts if each.id != halt.id)
        return list(islice(others, _MOST_HOLDERS)), count - (halt.id in active)
