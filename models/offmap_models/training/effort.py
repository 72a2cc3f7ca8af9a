"""How long to train, and how far a run has come."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Effort:
    """Training ends with whichever of the two runs out first."""

    minutes: float | None = None
    updates: int | None = None


@dataclass
class Progress:
    """`run` is a digest of the data and settings, which a resumed run must share."""

    run: str
    updates: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)

    def fraction(self, effort: Effort) -> float:
        return max(self.seconds / 60 / (effort.minutes or math.inf), self.updates / (effort.updates or math.inf))
