"""The agents of all replicas, through their records in the store.

Invariants:
- A record is written when an agent connects, and deleted only by a clean close or by an operator.
- Only the latest connection of an agent can change its record.
- `records` is the store's, with this replica's unwritten changes applied.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeAlias

from msgspec.structs import replace

from offmap.protocol.halt import new_id
from offmap_service.agents.registry import AgentRegistry
from offmap_service.agents.session import Session
from offmap_service.errors import Unavailable
from offmap_service.settings import Settings
from offmap_service.state.store_sync import StoreSync, log_change
from offmap_service.stores.base import encode
from offmap_service.stores.fleet import AgentChange, AgentRecord, Reading, Report, decode_readings

Presence: TypeAlias = Literal["connected", "lost", "absent"]

DEAD_REPLICA_SECONDS = 10.0
_HEARTBEAT_SECONDS = 1.0
_READINGS_SECONDS = 2.0
_ROUND_SECONDS = 0.5
_SECONDS_BETWEEN_ROUNDS = 0.02
_MOST_UNWRITTEN_PEAKS = 20_000
_MOST_USAGE_READS = 20


class FleetState:
    def __init__(self, store_sync: StoreSync, registry: AgentRegistry, address: str, settings: Settings) -> None:
        self.replica = f"{address} {new_id()}"
        """Another for each start of the process."""
        self.records: dict[str, AgentRecord] = {}
        self.revision = 0
        self.problem: str | None = None
        self.usage: defaultdict[str, float] = defaultdict(float)
        """Steps, episodes and seconds that are not yet added to the store's counts."""
        self.after_round: list[Callable[[], None]] = []
        self._store_sync = store_sync
        self._registry = registry
        self._changes: dict[str, AgentChange] = {}
        self._sending: dict[str, AgentChange] = {}
        self._sending_usage = False
        self._changed_sessions: set[Session] = set()
        self._store_revision: str | None = None
        self._heartbeats: dict[str, tuple[float, float]] = {}
        """Each replica's latest, and when it was first read here: replicas' clocks need not agree."""
        self._last_heartbeat = self._last_readings = 0.0
        self._readings: dict[str, dict[str, Reading]] = {}
        self._silent_seconds = settings.silent_seconds
        self.peaks_bytes = int(settings.peaks_mb * 2**20)
        self._peaks: deque[tuple[str, bytes]] = deque(maxlen=_MOST_UNWRITTEN_PEAKS)
        self._due = asyncio.Event()
        self._round_done = asyncio.Event()

    def add(self, session: Session) -> None:
        self.put(session.record(self.replica), new=True)

    def update(self, session: Session, urgent: bool = False) -> None:
        """Without `urgent` it waits for the next round, so that short episodes cost the store little."""
        self._changed_sessions.add(session)
        if urgent:
            self.revision += 1
            self._due.set()

    def put(self, record: AgentRecord, new: bool = False) -> None:
        self._change(AgentChange(record.agent, record.connection, record, new))

    def remove(self, record: AgentRecord) -> None:
        self._change(AgentChange(record.agent, record.connection, None))

    def add_peaks(self, model: str, record: bytes) -> None:
        """It is written with the next round, and so costs the store no write of its own."""
        self._peaks.append((model, record))

    def write_all_again(self) -> None:
        for record in list(self.records.values()):
            if record.replica == self.replica or record.state == "lost":
                self.put(record, new=True)

    def absent(self) -> list[AgentRecord]:
        """The records of agents that are not connected to this replica."""
        sessions = self._registry.sessions
        return [record for agent, record in self.records.items() if agent not in sessions]

    async def look_up(self, agent: str) -> AgentRecord | None:
        """Its record as of now. `records` can be half a second behind other replicas."""
        if session := self._registry.sessions.get(agent):
            return session.record(self.replica)
        if agent not in self._changes and agent not in self._sending:
            with suppress(Unavailable):
                return await self._store_sync.ask(self._store_sync.store.agent, agent)
        return self.records.get(agent)

    async def usage_so_far(self) -> dict[str, float]:
        """The store's counts, with those not yet written. A read beside a write may lack some, so it is repeated."""
        for _ in range(_MOST_USAGE_READS):
            unwritten, sending = self.usage, self._sending_usage
            stored = await self._store_sync.ask(self._store_sync.store.usage)
            if self.usage is unwritten and not sending:
                break
            await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)
        return {name: stored.get(name, 0) + unwritten.get(name, 0) for name in {*stored, *unwritten}}

    def is_dead(self, replica: str) -> bool:
        since = self._heartbeats.setdefault(replica, (0.0, time.monotonic()))[1]
        return replica != self.replica and time.monotonic() - since > DEAD_REPLICA_SECONDS

    def presence(self, record: AgentRecord | None) -> Presence:
        """An agent that is away counts as lost from the start: it cannot hear of a halt."""
        return "absent" if record is None else "connected" if record.state == "connected" else "lost"

    def reading(self, record: AgentRecord) -> Reading | None:
        return self._readings.get(record.replica, {}).get(record.agent) if record.state == "connected" else None

    def last_seen(self, record: AgentRecord) -> float:
        heartbeat = self._heartbeats.get(record.replica, (0.0, 0.0))[0]
        return max(record.seen, heartbeat) if record.state == "connected" else record.seen

    async def refresh(self, seconds: float = 1.0) -> bool:
        """Wait for a whole round that starts after now. False if it fails or takes too long."""
        if self._store_sync.read_problem:
            return False
        try:
            async with asyncio.timeout(seconds):
                for _ in range(2):
                    self._due.set()
                    await self._round_done.wait()
        except TimeoutError:
            return False
        return self.problem is None

    async def keep_exchanging(self) -> None:
        while True:
            self._due.clear()
            try:
                await self.exchange()
                problem = None
            except Unavailable as error:
                problem = str(error)
                # Nobody could write a heartbeat meanwhile.
                self._heartbeats = {name: (beat, time.monotonic()) for name, (beat, _) in self._heartbeats.items()}
            if not self._store_sync.read_problem:
                log_change(self.problem, problem, "the agents' records are written again")
            self.problem = problem
            for listener in () if problem else self.after_round:
                listener()
            self._round_done.set()
            self._round_done = asyncio.Event()
            await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _ROUND_SECONDS)

    async def exchange(self) -> None:
        report, store = self._report(), self._store_sync.store
        self._sending_usage = bool(report.usage)
        try:
            fleet = await self._store_sync.ask(store.exchange, report, self._store_revision)
        except BaseException:
            later, self._changes = self._changes, self._sending
            for change in later.values():
                self._queue(change)
            for name, amount in report.usage.items():
                self.usage[name] += amount
            self._peaks.extendleft(reversed(report.peaks))
            self._last_heartbeat = 0.0
            raise
        finally:
            self._sending, self._sending_usage = {}, False
        self._store_revision = fleet.revision
        for replica in report.ended:
            del self._heartbeats[replica]
        for replica, heartbeat in fleet.heartbeats.items():
            if heartbeat != self._heartbeats.get(replica, (None,))[0]:
                self._heartbeats[replica] = heartbeat, time.monotonic()
        if report.readings:
            self._readings = {
                name: decode_readings(json) for name, json in fleet.readings.items() if name != self.replica
            }
        if fleet.records is not None:
            self.records = {record.agent: record for record in fleet.records}
            self.revision += 1
            for change in self._changes.values():
                self._apply(change)
        if report.heartbeat:
            self._correct_own_records()

    def _correct_own_records(self) -> None:
        """Others give up a replica's agents while it is frozen, or cut off from the store."""
        for agent, session in self._registry.sessions.items():
            record = self.records.get(agent)
            if (record is None or record.state == "lost") and session.idle_seconds < _ROUND_SECONDS:
                self.add(session)

    def _report(self) -> Report:
        for session in self._changed_sessions:
            if self._registry.sessions.get(session.agent) is session:
                record, known = session.record(self.replica), self.records.get(session.agent)
                if known and replace(record, seen=known.seen, step=known.step) != known:
                    self.put(record)
        self._changed_sessions.clear()
        self._due.clear()
        self._sending, self._changes = self._changes, {}
        heartbeat, usage, ended, readings = None, {}, [], self._readings_if_due()
        # With Redis the heartbeat also shows whether it takes writes. An idle service leaves its disk alone.
        wanted = self._registry.sessions or self._sending or self.usage or readings or not self._store_sync.store.local
        if wanted and time.monotonic() - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            heartbeat, self._last_heartbeat = time.time(), time.monotonic()
            usage, self.usage = dict(self.usage), defaultdict(float)
            if dead := set(filter(self.is_dead, list(self._heartbeats))):
                ended = list(dead - {record.replica for record in self.records.values() if record.state != "lost"})
        changes, peaks = list(self._sending.values()), list(self._peaks)
        self._peaks.clear()
        return Report(self.replica, heartbeat, changes, usage, ended, readings, peaks, self.peaks_bytes)

    def _readings_if_due(self) -> bytes | None:
        """Only while another replica runs."""
        others = (name for name in self._heartbeats if name != self.replica and not self.is_dead(name))
        if time.monotonic() - self._last_readings < _READINGS_SECONDS or not any(others):
            return None
        self._last_readings, silent = time.monotonic(), self._silent_seconds
        return encode({agent: session.reading(silent) for agent, session in self._registry.sessions.items()})

    def _change(self, change: AgentChange) -> None:
        if self._apply(change):
            self._queue(change)
            self._due.set()

    def _queue(self, change: AgentChange) -> None:
        earlier = self._changes.get(change.agent)
        self._changes[change.agent] = change._replace(new=True) if earlier and earlier.new else change

    def _apply(self, change: AgentChange) -> bool:
        known = self.records.get(change.agent)
        if not change.new and (known is None or known.connection != change.connection):
            return False
        if change.record is None:
            self.records.pop(change.agent, None)
        else:
            self.records[change.agent] = change.record
        record = change.record
        if change.new or not (record and known) or (known.state, known.stopped) != (record.state, record.stopped):
            self.revision += 1
        return True
