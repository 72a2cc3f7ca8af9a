"""Which agents have reported that they stopped. A fleet halt waits for every agent of every replica."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from offmap.protocol.halt import FLEET, Halt
from offmap_service.agents.fleet import FleetState
from offmap_service.agents.registry import AgentRegistry
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores import events


class Confirmations:
    def __init__(self, store_sync: StoreSync, registry: AgentRegistry, fleet: FleetState) -> None:
        self._store_sync = store_sync
        self._registry = registry
        self._fleet = fleet
        self._latest: dict[str, str] = {}
        """For each fleet halt, who last confirmed it here. No record may show that any more."""
        store_sync.active_halts.on_agent_event = self._hear
        fleet.after_round.append(self._confirm_fleet_halts)

    def confirm(self, halt: Halt, agent: str | None) -> None:
        """Note that `agent` has stopped. Without one, it is the halt's own agent."""
        agent = agent or halt.agent
        self._note(halt, agent)
        if halt.agent != FLEET:
            if not halt.confirmed:
                self._store_sync.record(events.confirmed(halt, agent))
        elif halt.active:
            self._latest[halt.id] = agent
            record = self._fleet.records.get(agent)
            if record and agent not in self._registry.sessions and halt.id not in record.confirmed:
                self._store_sync.record(events.Event(kind="confirmed", by=agent, halt=halt, agent=agent))

    def of(self, halt: Halt) -> tuple[list[str], list[str]]:
        """The agents that it waits for, and those that have confirmed it. A dismissed agent is neither."""
        if not halt.active:
            return [], []
        if halt.agent != FLEET:
            if halt.confirmed:
                return [], [halt.agent]
            dismissed = halt.dismissed and halt.agent not in self._fleet.records  # Not once it has connected again.
            return [] if dismissed else [halt.agent], []
        agents = sorted(self._agents(halt))
        return [agent for agent, stopped in agents if not stopped], [agent for agent, stopped in agents if stopped]

    def shown(self, halt: Halt, unconfirmed: list[str]) -> Halt:
        """A fleet halt is unconfirmed again while a newcomer has not stopped, or other replicas cannot be asked."""
        unknown = self._fleet.problem and not self._store_sync.store.local
        if halt.agent == FLEET and halt.active and (unconfirmed or unknown):
            return replace(halt, confirmed=False, confirmed_time=None)
        return halt

    def _agents(self, halt: Halt) -> Iterator[tuple[str, bool]]:
        for agent, session in self._registry.sessions.items():
            yield agent, halt.id in session.confirmed or (session.peer is None and session.at_rest)
        for record in self._fleet.absent():
            yield record.agent, record.has_stopped_for(halt.id)

    def _note(self, halt: Halt, agent: str) -> None:
        if session := self._registry.sessions.get(agent):
            if halt.active:
                session.confirmed.add(halt.id)
            session.stopped = session.held is not None and session.take_over is None
            self._fleet.update(session, urgent=True)
        elif (record := self._fleet.records.get(agent)) and record.state != "connected":
            self._fleet.put(structs.replace(record, stopped=True))

    def _hear(self, event: events.Event) -> None:
        if event.kind == "confirmed" and event.halt and event.agent:
            self._note(event.halt, event.agent)

    def _confirm_fleet_halts(self) -> None:
        halts = self._store_sync.active_halts.of_fleet()
        self._latest = {halt.id: self._latest[halt.id] for halt in halts if halt.id in self._latest}
        for halt in halts:
            if not halt.confirmed:
                unconfirmed, stopped = self.of(halt)
                by = halt.dismissed[-1].by if halt.dismissed else self._latest.get(halt.id, next(iter(stopped), None))
                if by and not unconfirmed:
                    self._store_sync.record(events.confirmed(halt, by))
