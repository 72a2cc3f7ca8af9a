"""The way of a step through the service, the same for websocket and HTTP agents."""

import asyncio
import time
from dataclasses import replace

from offmap.errors import InputError, OffmapError
from offmap.protocol.halt import MAX_REASON, Halt
from offmap.protocol.messages import Reply, Restore, Source
from offmap.protocol.verdict import finite
from offmap_models.monitoring.agent_state import AgentState, Incident, restore, start
from offmap_service.agents.fleet import FleetState
from offmap_service.agents.session import Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts.manager import HaltManager
from offmap_service.metrics import Metrics
from offmap_service.models.served_models import LoadedModel
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.steps.batcher import Batcher

_LEAST_SHARED_WARM_UP = 8
_SECONDS_BETWEEN_MOVES = 0.05
_LONGEST_COUNTED_GAP = 10.0


class StepProcessor:
    def __init__(
        self,
        batcher: Batcher,
        active_halts: ActiveHalts,
        halt_manager: HaltManager,
        fleet: FleetState,
        metrics: Metrics,
    ) -> None:
        self._batcher = batcher
        self._active_halts = active_halts
        self._halt_manager = halt_manager
        self._fleet = fleet
        self._metrics = metrics
        self._warming = 0
        self._next_move = 0.0

    def should_move(self, session: Session, first: bool) -> bool:
        """Whether to hand the agent to a swapped-in model now. In mid-episode they go one at a time."""
        if session.version is session.served.current:
            return False
        if not first:
            if self._warming or time.monotonic() < self._next_move:
                return False
            self._next_move = time.monotonic() + _SECONDS_BETWEEN_MOVES
        return True

    async def step(self, session: Session, step: int, source: Source, data: bytes) -> Reply:
        position = start(session.version.detector(source)) if step == 0 else self.position(session, source)
        position.check(step, data)
        if position.detector.rule is None:
            self.check_calibrated(session.version, session.agent, session.shadow)
        scoring = self._batcher.submit(position, data, session.served.name)
        if step == 0:
            session.source = source
            session.rearm()
        if session.at_rest or step == 0:
            session.at_rest, session.has_acted = False, True
            self._fleet.update(session)
        outcome = await scoring
        session.position, reply = position.after(outcome), position.reply(outcome)
        self._count(session, step)
        if outcome.fired or outcome.invalid:
            await self._react(session, Incident(position, data, outcome), reply)
        session.fired = outcome.fired
        session.note(reply, 1.0 if outcome.fired else finite(outcome.nearness))
        return reply

    def rest(self, session: Session) -> None:
        """The agent's episode is over."""
        session.at_rest = True
        self._fleet.update(session)

    def check_calibrated(self, version: LoadedModel, agent: str, shadow: bool) -> None:
        """An agent must not believe that it is protected by a model that cannot halt it."""
        if version.first_detector.rule is None and not (shadow or self._active_halts.in_shadow(agent, version.name)):
            raise Refused(
                409,
                f"model {version.name} is not calibrated, so it would halt nobody: "
                "run `offmap calibrate`, or connect in shadow mode",
            )

    def _count(self, session: Session, step: int) -> None:
        """Steps that could have been halted falsely, for the measured rate."""
        if session.held is None and not self.in_shadow(session):
            usage, (steps, episodes, seconds) = self._fleet.usage, session.version.counters
            usage[steps] += 1
            if step:
                usage[seconds] += min(session.idle_seconds, _LONGEST_COUNTED_GAP)
            else:
                usage[episodes] += 1

    def position(self, session: Session, source: Source) -> AgentState:
        if session.position is None:
            raise Refused(409, f"step before reset: agent {session.agent!r} has no episode in progress here")
        if source != session.source:
            raise InputError("an agent sends its own h in every step of an episode, or in none")
        return session.position

    async def restore(self, session: Session, request: Restore) -> None:
        excerpt = request.excerpt
        detector = session.version.detector(excerpt.source)
        if not excerpt.steps:
            position, incidents = restore(detector, request)
        else:
            self._warming += 1
            try:
                steps = max(_LEAST_SHARED_WARM_UP, session.version.warm_up // self._warming)
                position, incidents = await asyncio.to_thread(restore, detector, request, steps)
            finally:
                self._warming -= 1
        session.source, session.position = excerpt.source, position
        if (missed := position.step - request.judged) > 0:
            self._metrics.unscored.labels("unreachable").inc(missed)
        for incident in incidents:
            await self._react(session, incident)

    async def refuse(self, session: Session, error: OffmapError, halt: bool) -> None:
        """Count a step that was not scored and, if `halt`, stop its agent."""
        self._metrics.unscored.labels("overload" if isinstance(error, Unavailable) else "refused").inc()
        if halt and session.held is None:
            await self._halt_manager.raise_durably(
                Halt(
                    agent=session.agent,
                    cause="invalid",
                    reason=str(error)[:MAX_REASON],
                    by="offmap",
                    step=session.position.step if session.position else 0,
                    model=session.served.name,
                    labels=session.labels,
                )
            )

    def in_shadow(self, session: Session) -> bool:
        return session.shadow or self._active_halts.in_shadow(session.agent, session.served.name)

    async def _react(self, session: Session, incident: Incident, reply: Reply | None = None) -> None:
        if incident.outcome.invalid:
            self._metrics.unscored.labels("failed" if incident.outcome.failure else "invalid").inc()
        if session.held is not None:
            return
        if incident.outcome.invalid or not self.in_shadow(session):
            halt = await asyncio.to_thread(incident.halt, session.agent, session.served.name, session.labels)
            await self._halt_manager.raise_durably(replace(halt, detector=session.version.first_detector.digest))
            return
        if not session.would_halt:
            session.would_halt = True
            self._metrics.would_halts.labels(session.served.name).inc()
        if reply and not (session.fired and reply.step):
            reply.finding, reply.reason = await asyncio.to_thread(incident.explain)
