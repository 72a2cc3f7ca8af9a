"""The way of a step through the service, the same for websocket and HTTP agents."""

import asyncio
import time
from dataclasses import replace

from offmap.errors import InputError, OffmapError
from offmap.protocol.halt import Halt
from offmap.protocol.messages import Reply, Restore, Source
from offmap.protocol.verdict import finite
from offmap_models.monitoring.agent_state import AgentState, Incident, Outcome, restore, start
from offmap_service.agents.fleet import FleetState
from offmap_service.agents.session import Session
from offmap_service.errors import Refused, Unavailable
from offmap_service.halts.manager import HaltManager
from offmap_service.metrics import Metrics
from offmap_service.models.served_models import LoadedModel
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.steps import peaks, teleoperation
from offmap_service.steps.batcher import Batcher

_LEAST_SHARED_WARM_UP = 8
_SECONDS_BETWEEN_MOVES = 0.05
_LONGEST_COUNTED_GAP = 10.0
_CALM_SECONDS = 10.0
"""In shadow mode, the rule must rest for this long before it makes another would-be halt in the same episode."""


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
        if session.version.model is session.served.current.model:
            return False
        if not first:
            if self._warming or time.monotonic() < self._next_move:
                return False
            self._next_move = time.monotonic() + _SECONDS_BETWEEN_MOVES
        return True

    async def step(self, session: Session, step: int, source: Source, data: bytes, task: str | None) -> Reply:
        position = start(session.version.detector(source), 0, task) if step == 0 else self.position(session, source)
        position.check(step, data)
        if position.detector.rule is None:
            self.check_calibrated(session.version, session.agent, session.shadow)
        scoring = self._batcher.submit(position, data, session.served.name)
        if step == 0:
            self.end_episode(session)
            session.source = source
            session.rearm()
        if session.at_rest or step == 0:
            session.at_rest, session.has_acted = False, True
            self._fleet.update(session)
        outcome = await scoring
        session.position, reply = position.after(outcome), position.reply(outcome)
        reply.shadow = self.in_shadow(session)
        if session.held is None:
            self._count(session, reply, position, outcome)
        elif session.take_over:
            teleoperation.note(self._halt_manager, session, session.take_over, position, data, reply)
        if outcome.failed and session.held is None:
            await self._fail(session, Incident(position, data, outcome), reply)
        if outcome.fired or outcome.invalid:
            await self._react(session, Incident(position, data, outcome), reply)
        # A websocket client counts its own failures, because it may move between replicas.
        if (too_many := session.attempts.note(reply)) and not (session.peer or session.held or reply.shadow):
            await self._halt_manager.raise_durably(session.new_halt("task", too_many, step, reply.failure))
        session.note(reply, 1.0 if outcome.fired else finite(outcome.nearness))
        return reply

    def rest(self, session: Session) -> None:
        """The agent's episode is over."""
        session.at_rest = True
        self.end_episode(session)
        self._fleet.update(session)

    def end_episode(self, session: Session, halt: Halt | None = None) -> None:
        """Store what is open. The agent has finished, left, or been stopped by `halt`."""
        peaks.close(self._fleet, session, halt)
        teleoperation.close(self._halt_manager, session)
        if halt and session.attempting:
            self._fleet.usage[session.version.counters["halted_attempts"]] += 1
        session.attempting = False

    def check_calibrated(self, version: LoadedModel, agent: str, shadow: bool) -> None:
        """An agent must not believe that it is protected by a model that cannot halt it."""
        if version.first_detector.rule is None and not (shadow or self._active_halts.in_shadow(agent, version.name)):
            raise Refused(
                409,
                f"model {version.name} is not calibrated, so it would halt nobody: "
                "run `offmap calibrate`, or connect in shadow mode",
            )

    def _count(self, session: Session, reply: Reply, before: AgentState, outcome: Outcome) -> None:
        """A step of an agent that runs: for the measured rates, and for the episode's peaks."""
        usage, counters, step = self._fleet.usage, session.version.counters, reply.step
        if not reply.shadow:
            usage[counters["steps"]] += 1
            usage[counters["episodes"]] += step == 0
        if step:
            seconds = "shadow_seconds" if reply.shadow else "seconds"
            usage[counters[seconds]] += min(session.idle_seconds, _LONGEST_COUNTED_GAP)
        if step == 1:
            session.attempting = True
            usage[counters["attempts"]] += 1
            self._metrics.attempts.labels(session.served.name).inc()
        if outcome.fired and session.would_halt and _has_rested(session, step):
            peaks.close(self._fleet, session)  # So that each record has one would-be halt, and one mark.
        if self._fleet.peaks_bytes and outcome.ratios is not None and not (outcome.invalid or outcome.mistimed):
            peaks.note(self._fleet, session, before.detector, outcome.ratios)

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
            step = session.position.step if session.position else 0
            await self._halt_manager.raise_durably(session.new_halt("invalid", str(error), step))

    def in_shadow(self, session: Session) -> bool:
        return session.shadow or self._active_halts.in_shadow(session.agent, session.served.name)

    async def _react(self, session: Session, incident: Incident, reply: Reply | None = None) -> None:
        if incident.outcome.invalid:
            self._metrics.unscored.labels("failed" if incident.outcome.failure else "invalid").inc()
        if session.held is not None:
            return
        step, spared = incident.before.step, self.in_shadow(session) and not incident.halts_in_shadow
        if not spared or _has_rested(session, step):
            halt = await asyncio.to_thread(incident.halt, session.agent, session.served.name, session.labels)
            halt = replace(halt, detector=session.version.digest)
            if not spared:
                await self._halt_manager.raise_durably(halt)
                return
            session.would_halt = replace(halt, kind="would_halt")
            self._metrics.would_halts.labels(session.served.name).inc()
            self._report(session, session.would_halt)
            if reply:
                reply.finding, reply.reason = halt.finding, halt.reason
        elif session.would_halt:
            peaks.attach(session, session.would_halt)  # A long episode's next record has the same cause.
            if reply and session.fired_step != step - 1:
                reply.finding, reply.reason = await asyncio.to_thread(incident.explain)
        session.fired_step = step

    async def _fail(self, session: Session, incident: Incident, reply: Reply) -> None:
        session.attempting = False
        self._fleet.usage[session.version.counters["failures"]] += 1
        finding, reason = reply.failure, reply.failure_reason = await asyncio.to_thread(incident.explain_failure)
        self._metrics.failures.labels(session.served.name, finding.kind).inc()
        report = session.new_halt("novelty", reason, reply.step, finding)
        self._report(session, replace(report, kind="failure", detector=session.version.digest))

    def _report(self, session: Session, report: Halt) -> None:
        peaks.attach(session, report)
        if kept := self._halt_manager.report(report):
            session.reports.append(kept)


def _has_rested(session: Session, step: int) -> bool:
    if session.fired_step is None:
        return True
    rate = session.version.model.spaces.rate
    return bool(rate and step - session.fired_step > _CALM_SECONDS * rate)
