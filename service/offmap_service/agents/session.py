"""What a replica keeps for one agent."""

import asyncio
import math
import time
from array import array
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, TypeAlias

from offmap.protocol.halt import Halt
from offmap.protocol.history import StepHistory
from offmap.protocol.messages import Reply, Source, Terms
from offmap.protocol.verdict import Verdict, under, verdict_of
from offmap_models.monitoring.agent_state import AgentState
from offmap_service.models.served_models import LoadedModel, Served

Status: TypeAlias = Literal["ok", "warning", "would_halt", "halted", "cleared", "silent"]

TRACE_STEPS = 200
TRACE_COLUMNS = ("time", "step", "kl", "kl_bound", "cusum")


class Peer(Protocol):
    """The websocket of a session."""

    instance: str

    def notify(self) -> None:
        """The agent's halts have changed."""

    async def dismiss(self, reason: str) -> None:
        """Close, so that the client connects again."""


@dataclass(eq=False, slots=True)
class Session:
    agent: str
    served: Served
    version: LoadedModel
    """What judges it. After a swap this lags behind `served` until the agent has been warmed up."""
    labels: dict[str, str]
    shadow: bool
    peer: Peer | None = None
    source: Source = "model"
    position: AgentState | None = None
    held: Halt | None = None
    """As in the client's latch: the first standing halt, or the cleared one that awaits a reset."""
    confirmed: set[str] = field(default_factory=set)
    evidenced: set[str] = field(default_factory=set)
    latest: tuple[Reply, Terms] | None = None
    seen: float = field(default_factory=time.monotonic)
    would_halt: bool = False
    """Whether shadow mode has spared it in this episode."""
    trace: "array[float]" = field(default_factory=lambda: array("d"))
    # A websocket client keeps its own tape and sends one step at a time. For HTTP, the service sees to both.
    tape: StepHistory | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    seq: int | None = None
    checksum: int = 0

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.seen

    def hold(self, standing: list[Halt]) -> None:
        if standing:
            self.held = standing[0]
        elif self.held is not None:
            self.held = replace(self.held, active=False)
        ids = {halt.id for halt in standing}
        self.confirmed &= ids
        self.evidenced &= ids

    def rearm(self) -> None:
        self.would_halt = False
        if self.held is not None and not self.held.active:
            self.held = None

    def note(self, reply: Reply) -> None:
        terms, trace = self.version.terms[self.source], self.trace
        self.latest, self.seen = (reply, terms), time.monotonic()
        scores, nan = dict(zip(terms.names, reply.scores, strict=False)), math.nan
        cusum = nan if reply.cusum is None else reply.cusum
        trace.extend((time.time(), reply.step, scores.get("kl", nan), scores.get("kl_bound", nan), cusum))
        if len(trace) > 1.5 * TRACE_STEPS * len(TRACE_COLUMNS):
            del trace[: -TRACE_STEPS * len(TRACE_COLUMNS)]

    def traced(self, column: str) -> "array[float]":
        return self.trace[TRACE_COLUMNS.index(column) :: len(TRACE_COLUMNS)][-TRACE_STEPS:]

    def verdict(self) -> Verdict:
        """The latest step's scores, with the halt that holds now."""
        if self.latest is None:
            return under(self.held, Verdict(step=0))
        reply, terms = self.latest
        reply.halt = self.held
        return verdict_of(reply, terms)

    def status(self, silent_seconds: float) -> Status:
        if self.held is not None:
            return "halted" if self.held.active else "cleared"
        if self.idle_seconds > silent_seconds:
            return "silent"
        if self.would_halt:
            return "would_halt"
        return "warning" if self.latest is not None and self.latest[0].warning else "ok"
