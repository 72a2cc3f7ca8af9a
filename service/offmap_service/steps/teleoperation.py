"""Keeps what a person does during a take-over, as reports whose evidence holds all of their steps."""

import time
from dataclasses import replace

from offmap.protocol.halt import Halt
from offmap.protocol.messages import MAX_EVIDENCE_STEPS, Excerpt, Reply
from offmap_models.monitoring.agent_state import AgentState
from offmap_service.agents.session import Recording, Session
from offmap_service.halts.manager import HaltManager

_MOST_BYTES = 32 << 20


def note(
    halt_manager: HaltManager, session: Session, take_over: Halt, before: AgentState, data: bytes, reply: Reply
) -> None:
    if take_over.id not in session.confirmed:
        return  # The policy sent this step before it heard of the take-over.
    if session.recording and session.recording.version is not session.version:
        close(halt_manager, session)
    if session.recording is None:
        start = before.detector.digest, before.step, before.row, before.state
        session.recording = Recording(take_over, session.version, Excerpt(session.source, *start, [], [], []))
    excerpt = session.recording.excerpt
    excerpt.steps.append(data)
    excerpt.times.append(time.time())
    excerpt.scores.append(reply.scores)
    if len(excerpt.steps) >= min(MAX_EVIDENCE_STEPS, _MOST_BYTES // before.detector.dtype.itemsize):
        close(halt_manager, session)


def close(halt_manager: HaltManager, session: Session) -> None:
    recording, session.recording = session.recording, None
    if recording is None:
        return
    take_over, version, excerpt = recording
    report = session.new_halt("operator", take_over.reason, excerpt.step + len(excerpt.steps) - 1)
    report = replace(report, kind="teleoperation", by=take_over.by, covers=(take_over.id,))
    if kept := halt_manager.report(report):
        halt_manager.evidence_keeper.save(kept, excerpt, version)
