"""The way of a step through the service, the same for websocket and HTTP agents."""

import asyncio
import time

from offmap.errors import InputError, OffmapError
from offmap.protocol.halt import MAX_REASON, Halt
from offmap.protocol.messages import Reply, Restore, Source
from offmap_models.monitoring.agent_state import AgentState, Incident, restore, start
from offmap_service.agents.session import Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts.manager import HaltManager
from offmap_service.metrics import Metrics
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.steps.batcher import Batcher

_LEAST_SHARED_WARM_UP = 8
_SECONDS_BETWEEN_MOVES = 0.05


class StepProcessor:
    def __init__(
        self, batcher: Batcher, active_halts: ActiveHalts, halt_manager: HaltManager, metrics: Metrics
    ) -> None:
        self._batcher = batcher
        self._active_halts = active_halts
        self._halt_manager = halt_manager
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
        scoring = self._batcher.submit(position, data, session.served.name)
        if step == 0:
            session.source = source
            session.rearm()
        outcome = await scoring
        session.position = position.after(outcome)
        if outcome.fired or outcome.invalid:
            await self._react(session, Incident(position, data, outcome))
        reply = position.reply(outcome)
        session.note(reply)
        return reply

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

    async def _react(self, session: Session, incident: Incident) -> None:
        if incident.outcome.invalid:
            self._metrics.unscored.labels("failed" if incident.outcome.failure else "invalid").inc()
        if session.held is not None:
            return
        if incident.outcome.invalid or not self.in_shadow(session):
            halt = await asyncio.to_thread(incident.halt, session.agent, session.served.name, session.labels)
            await self._halt_manager.raise_durably(halt)
        elif not session.would_halt:
            session.would_halt = True
            self._metrics.would_halts.labels(session.served.name).inc()
