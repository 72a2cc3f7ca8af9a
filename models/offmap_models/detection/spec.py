"""What is known about a score, so that nothing has to parse its name."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ScoreSpec:
    """Larger scores are stranger.

    The rule keeps running sums of a `summed` score, on a scale that it learns. Any other score gets a plain limit, so
    its source must average it, and scale it so that a nominal episode peaks between about 1 and 5.
    """

    name: str
    key: str | None = None
    """The observation key that it looks at, if only one."""
    feature: str | None = None
    side: Literal["prior", "post", "linear"] | None = None
    """The prediction that it tests."""
    statistic: str | None = None
    floor: float = -math.inf
    """Values up to this never halt."""
    may_halt: bool = True
    summed: bool = False
    span: float = 1.0
    """The steps that it averages over, and so stays high for after a brief event."""
    leniency: float = 1.0
    """Above 1, its limit lies that many times further beyond its nominal peaks, and it uses less of the budget."""
    heavy_tail: bool = False
    """Whether a rare nominal episode may peak far above the rest. That then raises the other scores' limits less."""
    far_floor: float = 0.0
    """The lowest limit under a budget in steps that reaches beyond the logs."""
    saturation: float | None = None
    """For an average of clipped terms: the value beyond which its tail is light."""
