"""One replica: its parts, who is admitted, and how it starts and ends."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from offmap.protocol.halt import check_agent, check_labels
from offmap_models.monitoring.detector import Detector
from offmap_service.agents.registry import DISPLACE_SECONDS, AgentRegistry
from offmap_service.agents.session import Peer, Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts.manager import HaltManager
from offmap_service.metrics import Metrics
from offmap_service.models.served_models import ServedModels
from offmap_service.replica.gauges import Gauges
from offmap_service.replica.throttle import Throttle
from offmap_service.settings import Settings
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.state.store_sync import StoreSync
from offmap_service.steps.batcher import Batcher
from offmap_service.steps.processor import StepProcessor
from offmap_service.stores.events import Swap
from offmap_service.stores.opening import open_store
from offmap_service.tasks import Tasks

log = logging.getLogger("offmap")

_SWEEP_SECONDS = 10.0
_FAREWELL_SECONDS = 3.0
# Agents leave one by one, so that the replica that takes them over is not flooded.
_SECONDS_PER_MOVE = 0.04
_LONGEST_MOVE_SECONDS = 15.0


class Service:
    """`make_detector` is called as `Detector` is, so that a benchmark can measure the service without a model."""

    def __init__(
        self, models: Sequence[str], settings: Settings, make_detector: Callable[..., Detector] = Detector
    ) -> None:
        self.settings = settings
        self.served_models = ServedModels(models, settings, make_detector)
        self.active_halts = ActiveHalts()
        self.store_sync = StoreSync(open_store(settings.store), self.active_halts)
        self.registry = AgentRegistry(self.active_halts, settings.max_agents)
        self.metrics = Metrics(self.served_models.served)
        self.batcher = Batcher(settings.max_queue, self.metrics.count_batch)
        self.halt_manager = HaltManager(settings, self.store_sync, self.registry, self.metrics)
        self.processor = StepProcessor(self.batcher, self.active_halts, self.halt_manager, self.metrics)
        self.throttle = Throttle()
        self.tasks = Tasks()
        self.draining = False
        self.listeners = 0
        self.closing = False
        self.active_halts.on_halt = self.registry.spread
        self.active_halts.on_swap = self._follow_swap
        parts = self.served_models, self.active_halts, self.store_sync, self.registry, self.batcher, self.halt_manager
        self.metrics.registry.register(Gauges(settings, *parts, lambda: self.not_ready))

    @property
    def not_ready(self) -> str | None:
        """Why no new agent is admitted."""
        return "the service is shutting down" if self.draining else self.store_sync.read_problem

    def new_session(
        self, agent: str, model: str | None, labels: dict[str, str], shadow: bool, peer: Peer | None = None
    ) -> Session:
        """A session that may be added to the roster."""
        check_agent(agent)
        self.check_wishes(labels, shadow)
        served = self.served_models.find(model)
        if problem := self.not_ready:
            raise Unavailable(problem)
        return Session(agent, served, served.current, labels, shadow, peer)

    def check_wishes(self, labels: dict[str, str], shadow: bool) -> None:
        check_labels(labels)
        if shadow and self.settings.forbid_agent_shadow:
            raise Refused(403, "this service does not let agents choose shadow mode")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.store_sync.open()
        await self.tasks.wait()  # The swaps that were found in the store.
        self.batcher.start()
        for chore in (self.store_sync.keep_reading, self.store_sync.keep_writing, self._sweep):
            self.tasks.spawn(chore())
        try:
            yield
        finally:
            await self.halt_manager.saving.wait(_FAREWELL_SECONDS)
            await self.halt_manager.saving.cancel()
            if not await self.store_sync.flush(_FAREWELL_SECONDS):
                log.error("%d changes to halts could not be written", len(self.store_sync.outbox))
            await self.tasks.cancel()
            self.batcher.stop()
            self.store_sync.close()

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
        self.closing = True
        self.store_sync.news.set()

    def _follow_swap(self, swap: Swap) -> None:
        self.tasks.spawn(self.served_models.follow(swap.name, self.store_sync))

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.registry.forget_quiet()
