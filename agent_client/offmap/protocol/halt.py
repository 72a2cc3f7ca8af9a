"""A halt, as the client, the service and its stores all see it."""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from offmap.errors import InputError
from offmap.protocol.finding import Finding

Cause: TypeAlias = Literal["novelty", "operator", "unreachable", "invalid", "task"]
Outcome: TypeAlias = Literal["real", "false"]
Kind: TypeAlias = Literal["halt", "take_over", "failure", "would_halt", "teleoperation"]
"""The first two hold their agent. The others are *reports*: they are kept like cleared halts, and are never active."""

HOLDING: tuple[Kind, ...] = ("halt", "take_over")
FLEET = "*"
MAX_NAME = 128
MAX_REASON = 1000
MAX_LABELS = 16


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, kw_only=True)
class Correction:
    """A change to a cleared halt's outcome."""

    time: float
    by: str
    reason: str
    outcome: Outcome | None
    previous: Outcome | None


@dataclass(frozen=True, kw_only=True)
class Dismissal:
    """An operator's word that a halt need not wait for a lost agent to confirm it."""

    agent: str
    by: str
    reason: str
    time: float


@dataclass(frozen=True, kw_only=True)
class Halt:
    """An order to stop, in force while `active`. Times are seconds since the Unix epoch."""

    id: str = field(default_factory=new_id)
    agent: str
    cause: Cause
    reason: str
    by: str
    active: bool = True
    confirmed: bool = False
    time: float = field(default_factory=time.time)
    step: int | None = None
    model: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float | None] = field(default_factory=dict)
    cusum: float | None = None
    threshold: float | None = None
    evidence: bool = False
    confirmed_time: float | None = None
    cleared_time: float | None = None
    cleared_by: str | None = None
    cleared_reason: str | None = None
    outcome: Outcome | None = None
    corrections: tuple[Correction, ...] = ()
    detector: str | None = None
    """The digest of the model and calibration that raised it."""
    finding: Finding | None = None
    kind: Kind = "halt"
    covers: tuple[str, ...] = ()
    """For a take-over, the halts under which the person may drive. For teleoperation, its take-over."""
    dismissed: tuple[Dismissal, ...] = ()


def take_over_of(standing: Collection[Halt]) -> Halt | None:
    """The take-over that lets a person drive an agent with these halts. Any halt that it does not cover stops them."""
    take_overs = (halt for halt in standing if halt.kind == "take_over")
    return next((each for each in take_overs if all(halt.id in (each.id, *each.covers) for halt in standing)), None)


def plain_value(value: Any) -> object:
    """For msgspec, which takes neither NumPy's scalars nor subclasses of str."""
    return value.item() if hasattr(value, "item") else "".join(value) if isinstance(value, str) else repr(value)


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable() and name.strip()):
        raise InputError(f"{what} must be 1 to {MAX_NAME} printable characters")


def check_agent(agent: object) -> None:
    check_name(agent, "an agent id")
    if agent == FLEET:
        raise InputError(f'the agent id "{FLEET}" stands for the whole fleet')


def check_labels(labels: dict[str, str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InputError(f"an agent can have at most {MAX_LABELS} labels")
    for name, value in labels.items():
        check_name(name, "a label's name")
        check_name(value, f'the label "{name}"')
