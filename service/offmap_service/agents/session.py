"""What a replica keeps for one agent."""

import asyncio
import math
import time
from array import array
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol, TypeAlias

from offmap.protocol.attempts import Attempts
from offmap.protocol.finding import Finding
from offmap.protocol.halt import MAX_REASON, Cause, Halt, new_id, take_over_of
from offmap.protocol.history import StepHistory
from offmap.protocol.messages import Excerpt, Hello, Reply, Source, Terms
from offmap.protocol.verdict import Verdict, failing, under, verdict_of
from offmap.spaces import Array
from offmap_models.monitoring.agent_state import AgentState
from offmap_models.monitoring.detector import Detector
from offmap_service.agents.sender import Sender
from offmap_service.models.served_models import LoadedModel, Served
from offmap_service.stores.fleet import AgentRecord, Reading

Status: TypeAlias = Literal[
    "ok", "warning", "would_halt", "halted", "taken_over", "cleared", "silent", "reconnecting", "lost"
]
Leaving: TypeAlias = Literal["closed", "sent away", "dropped"]

TRACE_STEPS = 200
TRACE_COLUMNS = ("time", "step", "kl", "kl_bound", "cusum", "nearness")
PEAK_SECONDS = 60.0


class Peer(Protocol):
    """The websocket of a session."""

    hello: Hello

    def notify(self) -> None:
        """The agent's halts have changed."""

    async def dismiss(self, reason: str) -> None:
        """Close, so that the client connects again."""


@dataclass(slots=True)
class OpenPeaks:
    """The highest ratio of each statistic to its limit, in the steps since `time`."""

    model: str
    detector: Detector
    ratios: Array
    time: float
    most_steps: float
    steps: int = 1
    report: Halt | None = None


class Recording(NamedTuple):
    """A person's steps that are not stored yet."""

    take_over: Halt
    version: LoadedModel
    excerpt: Excerpt


@dataclass(eq=False, slots=True)
class Session:
    agent: str
    served: Served
    version: LoadedModel
    """What scores it. After a swap this lags behind `served` until the agent has been warmed up."""
    labels: dict[str, str]
    shadow: bool
    peer: Peer | None = None
    connection: str = field(default_factory=new_id)
    source: Source = "model"
    at_rest: bool = True
    """From the client's word that an episode is over, until its next step."""
    has_acted: bool = False
    """Whether this process has sent a step, on this connection or an earlier one."""
    stopped: bool = False
    """Whether it has confirmed the halt that holds it."""
    position: AgentState | None = None
    held: Halt | None = None
    """As in the client's latch: the first standing halt, or the cleared one that awaits a reset."""
    take_over: Halt | None = None
    """Set while a person may drive it."""
    recording: Recording | None = None
    open_peaks: OpenPeaks | None = None
    attempts: Attempts = field(default_factory=Attempts)
    attempting: bool = False
    """Whether it is in an attempt that has neither failed nor been halted."""
    reports: list[Halt] = field(default_factory=list)
    """Those whose evidence has not been asked for yet."""
    confirmed: set[str] = field(default_factory=set)
    evidenced: set[str] = field(default_factory=set)
    latest: tuple[Reply, Terms] | None = None
    seen: float = field(default_factory=time.monotonic)
    would_halt: Halt | None = None
    """The latest halt that shadow mode has spared it in this episode."""
    fired_step: int | None = None
    """The latest step of this episode at which the rule fired."""
    nearness: float | None = None
    peaks: deque[tuple[float, float]] = field(default_factory=deque)
    """Falling values of `nearness`, each the highest since its second."""
    trace: "array[float]" = field(default_factory=lambda: array("d"))
    # A websocket client keeps its own history and sends its steps in order. For HTTP, the service sees to both.
    history: StepHistory | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    seq: int | None = None
    checksum: int = 0
    sender: Sender = field(default_factory=Sender)
    max_gap: float | None = None
    """The seconds for which an HTTP agent may be quiet in mid-episode. A websocket client times its own loop."""

    @property
    def model(self) -> str:
        return self.served.name

    @property
    def instance(self) -> str | None:
        return self.peer.hello.instance if self.peer else None

    @property
    def running(self) -> bool:
        return not self.at_rest and self.held is None

    @property
    def step(self) -> int | None:
        return self.latest[0].step if self.latest else None

    @property
    def last_seen(self) -> float:
        return time.time() - self.idle_seconds

    @property
    def nearness_peak(self) -> float | None:
        oldest = time.monotonic() - PEAK_SECONDS
        return next((value for second, value in self.peaks if second >= oldest), None)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.seen

    def hold(self, standing: list[Halt]) -> None:
        if standing:
            self.held = standing[0]
        elif self.held is not None:
            self.held = replace(self.held, active=False)
        self.take_over = take_over_of(standing)
        self.stopped &= self.take_over is None
        ids = {halt.id for halt in standing}
        self.confirmed &= ids
        self.evidenced &= ids

    def rearm(self) -> None:
        self.would_halt, self.fired_step = None, None
        if self.held is not None and not self.held.active:
            self.held, self.stopped = None, False
            self.attempts.forget()

    def note(self, reply: Reply, nearness: float | None) -> None:
        terms, trace = self.version.terms[self.source], self.trace
        self.latest, self.seen = (reply, terms), time.monotonic()
        # Where a model has the two KL scores, they come first.
        nan, has_kl = math.nan, reply.scores and terms.names[0] == "kl"
        kl = reply.scores[0] if has_kl else nan
        kl_bound = reply.scores[1] if has_kl and terms.names[1:2] == ("kl_bound",) else nan
        cusum, near = nan if reply.cusum is None else reply.cusum, nan if nearness is None else nearness
        trace.fromlist([time.time(), reply.step, kl, kl_bound, cusum, near])
        self.nearness = nearness
        if nearness is not None:
            self._note_peak(nearness, self.seen // 1)
        if len(trace) > 1.5 * TRACE_STEPS * len(TRACE_COLUMNS):
            del trace[: -TRACE_STEPS * len(TRACE_COLUMNS)]

    def _note_peak(self, nearness: float, second: float) -> None:
        peaks = self.peaks
        while peaks and peaks[-1][1] <= nearness:
            peaks.pop()
        if not peaks or peaks[-1][0] != second:
            peaks.append((second, nearness))
            while peaks[0][0] < second - PEAK_SECONDS:
                peaks.popleft()

    def new_halt(self, cause: Cause, reason: str, step: int | None, finding: Finding | None = None) -> Halt:
        return Halt(
            agent=self.agent,
            cause=cause,
            reason=reason[:MAX_REASON],
            by="offmap",
            step=step,
            model=self.model,
            labels=self.labels,
            finding=finding,
        )

    def record(self, replica: str) -> AgentRecord:
        hello = self.peer.hello if self.peer else None
        return AgentRecord(
            agent=self.agent,
            connection=self.connection,
            replica=replica,
            instance=self.instance,
            model=self.model,
            seen=self.last_seen,
            labels=self.labels,
            shadow=self.shadow,
            continues=hello.continues if hello else self.max_gap is None,
            running=self.running,
            stopped=self.stopped or (hello is None and self.at_rest),
            confirmed=tuple(sorted(self.confirmed)),
            step=self.step,
            halt_id=hello.halt_id if hello else None,
            http_instance=self.sender.instance,
            max_gap=self.max_gap,
        )

    def reading(self, silent_seconds: float) -> Reading:
        return Reading(self.status(silent_seconds), self.step, self.nearness, self.nearness_peak, self.last_seen)

    def traced(self, column: str) -> "array[float]":
        return self.trace[TRACE_COLUMNS.index(column) :: len(TRACE_COLUMNS)][-TRACE_STEPS:]

    def verdict(self) -> Verdict:
        """The latest step's scores, with the halt that holds now."""
        if self.latest is None:
            return under(self.held, Verdict(step=0))
        reply, terms = self.latest
        reply.halt = self.held
        return failing(self.attempts.failure, verdict_of(reply, terms))

    def status(self, silent_seconds: float) -> Status:
        if self.take_over is not None:
            return "taken_over"
        if self.held is not None:
            return "halted" if self.held.active else "cleared"
        if self.idle_seconds > silent_seconds:
            return "silent"
        if self.would_halt:
            return "would_halt"
        return "warning" if self.latest is not None and self.latest[0].warning else "ok"
