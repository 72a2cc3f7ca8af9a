"""What replicas tell each other through the store, which is also the audit trail.

Invariants of `merge`, which let copies of a halt arrive late, twice or in any order:
- A halt is cleared, confirmed or has evidence as soon as any copy says so, and for good.
- Who raised it, and who cleared it, is what the copy that was known first says.
"""

import time
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from offmap.protocol.halt import Halt

Kind: TypeAlias = Literal["raised", "confirmed", "evidence", "cleared", "shadow", "swap"]
Scope: TypeAlias = Literal["agent", "model"]


@dataclass(frozen=True, kw_only=True)
class Shadow:
    """Novelty does not halt this agent, or this model's agents, before the time `until`."""

    scope: Scope
    name: str
    until: float
    by: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Swap:
    """The models that replaced `name`, oldest first. It binds replicas that were started with `origin`."""

    name: str
    origin: str
    history: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One change, with the halt, shadow or swap as it stood afterwards. The store gives it its `id`."""

    id: str = ""
    kind: Kind
    by: str
    reason: str = ""
    time: float = field(default_factory=time.time)
    halt: Halt | None = None
    shadow: Shadow | None = None
    swap: Swap | None = None

    @property
    def setting(self) -> str:
        """The name under which the latest shadow or swap event of its kind is kept."""
        if self.shadow is not None:
            return f"shadow:{self.shadow.scope}:{self.shadow.name}"
        assert self.swap is not None
        return f"swap:{self.swap.name}"

    @property
    def ends_setting(self) -> bool:
        return self.shadow is not None and self.shadow.until <= self.time


def raised(halt: Halt) -> Event:
    return Event(kind="raised", by=halt.by, reason=halt.reason, time=halt.time, halt=halt)


def confirmed(halt: Halt, by: str) -> Event:
    return Event(kind="confirmed", by=by, halt=replace(halt, confirmed=True, confirmed_time=time.time()))


def cleared(halt: Halt, by: str, reason: str, outcome: Literal["real", "false"] | None = None) -> Event:
    after = replace(halt, active=False, cleared_time=time.time(), cleared_by=by, cleared_reason=reason, outcome=outcome)
    return Event(kind="cleared", by=by, reason=reason, halt=after)


def merge(known: Halt | None, copy: Halt) -> Halt:
    if known is None:
        return copy
    if copy.confirmed and not known.confirmed:
        known = replace(known, confirmed=True, confirmed_time=copy.confirmed_time)
    if copy.evidence and not known.evidence:
        known = replace(known, evidence=True)
    if known.active and not copy.active:
        known = replace(
            known,
            active=False,
            cleared_time=copy.cleared_time,
            cleared_by=copy.cleared_by,
            cleared_reason=copy.cleared_reason,
            outcome=copy.outcome,
        )
    return known
