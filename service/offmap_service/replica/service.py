"""One replica: its parts, who is admitted, and how it starts and ends."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from offmap.errors import OffmapError
from offmap.protocol.halt import FLEET, check_agent, check_labels
from offmap.protocol.messages import Claim
from offmap_models.monitoring.detector import Detector
from offmap_service.agents.fleet import FleetState
from offmap_service.agents.registry import DISPLACE_SECONDS, AgentRegistry
from offmap_service.agents.sender import Sockets
from offmap_service.agents.session import Leaving, Peer, Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts.confirmations import Confirmations
from offmap_service.halts.lost_agents import LostAgents
from offmap_service.halts.manager import HaltManager
from offmap_service.halts.views import HaltViews
from offmap_service.metrics import Metrics
from offmap_service.models.served_models import Served, ServedModels
from offmap_service.replica.throttle import Throttle
from offmap_service.settings import Settings
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.state.backup import MAX_HALTS, Backup
from offmap_service.state.halt_index import HaltIndex
from offmap_service.state.store_sync import StoreSync
from offmap_service.steps.batcher import Batcher
from offmap_service.steps.processor import StepProcessor
from offmap_service.stores.events import own_shadow
from offmap_service.stores.fleet import AgentRecord
from offmap_service.stores.moved_port import halts_left_behind, mark_in_use
from offmap_service.stores.opening import default_store, open_store
from offmap_service.tasks import Tasks

log = logging.getLogger("offmap")

_SWEEP_SECONDS = 10.0
_LAST_WRITE_SECONDS = 3.0
_HALTS_NAMED = 20
# Agents leave one by one, so that the replica that takes them over is not flooded.
_SECONDS_PER_MOVE = 0.04
_LONGEST_MOVE_SECONDS = 15.0


class Service:
    """`make_detector` is called as `Detector` is, so that a benchmark can measure the service without a model."""

    def __init__(
        self, models: Sequence[str], settings: Settings, make_detector: Callable[..., Detector] = Detector
    ) -> None:
        self.settings = settings
        self.address = f"{socket.gethostname()}:{settings.port}"
        self.served_models = ServedModels(models, settings, make_detector)
        self.metrics = Metrics(self.served_models.served)
        self.active_halts = ActiveHalts()
        store = open_store(settings.store or default_store(settings, self.served_models.served))
        self.store_sync = sync = StoreSync(store, self.active_halts)
        self.backup = Backup(sync, settings.port)
        self.halt_index = HaltIndex(sync)
        self.registry = AgentRegistry(self.active_halts, settings.max_agents)
        self.fleet = FleetState(sync, self.registry, self.address, settings)
        self.halt_manager = HaltManager(settings, sync, self.metrics)
        self.confirmations = Confirmations(sync, self.registry, self.fleet)
        self.lost_agents = LostAgents(sync, self.registry, self.fleet, self.halt_manager)
        self.halt_views = HaltViews(sync, self.fleet, self.confirmations)
        self.batcher = Batcher(settings.max_queue, self.metrics.count_batch)
        self.processor = StepProcessor(self.batcher, self.active_halts, self.halt_manager, self.fleet, self.metrics)
        self.throttle = Throttle()
        self.sockets = Sockets()
        self.tasks = Tasks()
        self.draining = False
        self.listeners = 0
        self.closing = False
        self.active_halts.on_halt = self.registry.spread
        self.active_halts.on_change = self.halt_index.note
        self.active_halts.on_swap = lambda swap: self.tasks.spawn(self.served_models.follow(swap.name, sync))
        self.registry.on_hold = self._held
        self.registry.on_leave = self._left
        sync.on_resync = self._resynced

    @property
    def closed_to_agents(self) -> str | None:
        """Why no new agent is admitted to any model."""
        return "the service is shutting down" if self.draining else self.store_sync.read_problem

    @property
    def not_ready(self) -> str | None:
        problems = (served.problem for served in self.served_models.served.values())
        return self.closed_to_agents or next(filter(None, problems), None)

    @property
    def problem(self) -> str | None:
        """What is wrong with the store."""
        return self.store_sync.read_problem or self.store_sync.write_problem or self.fleet.problem

    @property
    def revision(self) -> str:
        """Changes whenever a halt, a confirmation or the list of agents does."""
        return f"{self.store_sync.cursor} {self.active_halts.revision} {self.fleet.revision}"

    def new_session(
        self, agent: str, model: str | None, labels: dict[str, str], shadow: bool, peer: Peer | None = None
    ) -> Session:
        """A session that may be admitted."""
        check_agent(agent)
        served = self.served_models.find(model)
        if problem := self.closed_to_agents:
            raise Unavailable(problem)
        self.check_options(agent, served, labels, shadow)
        return Session(agent, served, served.current.for_agent(agent), labels, shadow, peer)

    def check_options(self, agent: str, served: Served, labels: dict[str, str], shadow: bool) -> None:
        check_labels(labels)
        if shadow and self.settings.forbid_agent_shadow:
            raise Refused(403, "this service does not let agents choose shadow mode")
        if served.problem and not shadow:
            raise Unavailable(served.problem)
        self.processor.check_calibrated(served.current, agent, shadow)

    def admit(self, session: Session, before: AgentRecord | None, claims: Sequence[Claim] = ()) -> None:
        """`before` is the agent's record from its previous connection."""
        self.registry.add(session)
        if before and before.instance and before.instance == session.instance:
            session.at_rest, session.has_acted = not before.running, True
        self.fleet.add(session)
        for claim in claims:
            self.halt_manager.accept_claim(session, claim)
        if before:
            self.lost_agents.replaced(before, session)
        was_in_shadow = bool(before and before.shadow)
        if session.shadow != was_in_shadow:
            self.store_sync.record(own_shadow(session.agent, session.shadow))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        sync = self.store_sync
        sync.recovered, in_use = self.backup.read(), None
        if self.settings.store is None:
            in_use, has_tokens = mark_in_use(sync.store), self.settings.operator_token is not None
            sync.recovered += halts_left_behind(sync.store, self.served_models.served, has_tokens)
        await sync.open()
        await self.tasks.wait()  # The swaps that were found in the store.
        with suppress(Unavailable):
            await self.fleet.exchange()
        self.batcher.start()
        for chore in (
            *(sync.keep_reading, sync.keep_writing, self.backup.keep_saving, self.halt_index.keep_current),
            *(self.fleet.keep_exchanging, self.lost_agents.keep_watching, self._sweep),
        ):
            self.tasks.spawn(chore())
        try:
            yield
        finally:
            problem = await self._write_all()
            await self.tasks.cancel()
            self.backup.discard_if_empty()
            self.batcher.stop()
            self.halt_index.close()
            sync.close()
            if in_use:
                in_use.release()
        if problem:
            raise OffmapError(problem)

    async def _write_all(self) -> str | None:
        """Says which halts could not be written."""
        sync, saving = self.store_sync, self.halt_manager.evidence_keeper.saving
        for session in self.registry.sessions.values():
            self.processor.end_episode(session)
        await saving.wait(_LAST_WRITE_SECONDS)
        await saving.cancel()
        await self.fleet.refresh()
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        while not await sync.flush(_LAST_WRITE_SECONDS) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        saved = await self.backup.save()
        if not (halts := sync.unwritten()):
            return None
        named = ", ".join("the fleet" if halt.agent == FLEET else halt.agent for halt in halts[:_HALTS_NAMED])
        kept = saved and len(halts) <= MAX_HALTS
        fate = "they return when this service starts again" if kept else "they are LOST: raise them again"
        return f"{len(halts)} halts could not be written to {sync.store.name} (of {named}); {fate}"

    async def drain(self) -> None:
        """Turn unready, give the load balancer time to notice, then send the agents elsewhere."""
        self.draining = True
        if not any(
            session.peer or session.idle_seconds < DISPLACE_SECONDS for session in self.registry.sessions.values()
        ):
            return
        log.info("draining: agents are being sent elsewhere")
        await asyncio.sleep(self.settings.drain_seconds)
        peers = [session.peer for session in self.registry.sessions.values() if session.peer]
        for peer in peers:
            self.tasks.spawn(peer.dismiss("the service is shutting down"))
            await asyncio.sleep(min(_SECONDS_PER_MOVE, _LONGEST_MOVE_SECONDS / len(peers)))

    def stop_listeners(self) -> None:
        """End the event streams, which the server would otherwise wait for."""
        self.closing = self.draining = True
        self.store_sync.news.set()

    def _held(self, session: Session) -> None:
        """A halt of this agent was raised or cleared."""
        self.processor.end_episode(session, session.held)
        self.fleet.update(session)

    def _left(self, session: Session, how: Leaving) -> None:
        self.processor.end_episode(session)
        self.lost_agents.left(session, how)

    def _resynced(self, replaced: bool) -> None:
        self.halt_index.reload(replaced)
        if replaced:
            self.fleet.write_all_again()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.registry.forget_quiet()
            for name, served in self.served_models.served.items():
                if served.problem:
                    await self.served_models.follow(name, self.store_sync)
