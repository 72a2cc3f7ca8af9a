"""Keeps the peaks of every episode that the service watches, so that limits can be fitted on real hours."""

import time

import numpy as np

from offmap.protocol.halt import Halt
from offmap.spaces import Array
from offmap_models.monitoring.detector import Detector
from offmap_service.agents.fleet import FleetState
from offmap_service.agents.session import OpenPeaks, Session
from offmap_service.stores.peaks import PeakRecord, encode_peaks

_LONGEST_SECONDS = 300
_LONGEST_STEPS_WITHOUT_RATE = 10_000


def note(fleet: FleetState, session: Session, detector: Detector, ratios: Array) -> None:
    """Runs at every step, so it does one operation on arrays."""
    current = session.open_peaks
    if current and current.detector is detector and current.steps < current.most_steps:
        np.fmax(current.ratios, ratios, current.ratios)
        current.steps += 1
        return
    close(fleet, session)
    rate = detector.model.spaces.rate
    most_steps = _LONGEST_SECONDS * rate if rate else _LONGEST_STEPS_WITHOUT_RATE
    session.open_peaks = OpenPeaks(session.served.name, detector, ratios.copy(), time.time(), most_steps)


def attach(session: Session, report: Halt) -> None:
    """A would-be halt replaces a failure, because only its mark says whether the peaks were nominal."""
    if (current := session.open_peaks) and (current.report is None or current.report.kind == "failure"):
        current.report = report


def close(fleet: FleetState, session: Session, halt: Halt | None = None) -> None:
    """`halt` is the one that has cut the episode short."""
    current, session.open_peaks = session.open_peaks, None
    if current is None:
        return
    if current.report and (halt is None or current.report.kind == "would_halt"):
        halt = current.report
    if current.steps == 1 and not (halt and halt.cause == "novelty"):
        return  # A reset alone is no episode.
    detector, rate = current.detector, current.detector.model.spaces.rate
    record = PeakRecord(
        session.agent,
        current.time,
        current.steps,
        current.steps / rate if rate else max(0.0, session.last_seen - current.time),
        detector.statistics_digest,
        detector.digest,
        (current.ratios * detector.limits).astype("<f4").tobytes(),
        *((halt.id, halt.kind, halt.cause) if halt else ()),
    )
    fleet.add_peaks(current.model, encode_peaks(record))
