"""What is known about a score, so that nothing has to parse its name."""

import math
from dataclasses import dataclass
from typing import Literal

ANOTHER_DAY = 1.2
"""The `margin` for a real robot's errors. Friction, temperature and load differ from day to day."""


@dataclass(frozen=True)
class ScoreSpec:
    """Larger scores are stranger.

    The rule keeps running sums of a `summed` score, on a scale that it learns. Any other score gets a plain limit, and
    should peak between about 1 and 5 in a nominal episode.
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
    slack: float = 1.0
    """Differences far below this mean nothing."""
    group: str = ""
    """Each group of scores has an equal share of the budget, and a level of its own."""
    margin: float = 1.0
    """Its limit is this many times wider than the logs ask for, because it differs from one day to the next."""

    @property
    def general(self) -> bool:
        """Whether it is of the whole observation, as `kl` is, and so names no cause."""
        return not (self.key or self.side or self.statistic)
