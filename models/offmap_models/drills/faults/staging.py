"""Staging faults in copies of logged episodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import NamedTuple, TypeAlias

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.scores.features import feature_periods, features, vector_keys
from offmap_models.scores.joints.commands import find_drivers

_CATCH_SECONDS, _FEWEST_CATCH_ROWS = 2.0, 10
ASSUMED_RATE = 30.0
_SHORTEST_RUN = 20
# Each row names a mapping from a fault's name to the fault.
FAULT_TABLES = (
    "offmap_models.drills.faults.joints:FAULTS",
    "offmap_models.drills.faults.commands:FAULTS",
    "offmap_models.drills.faults.cameras:FAULTS",
)


def catch_rows(rate: float | None) -> int:
    return max(round(_CATCH_SECONDS * (rate or ASSUMED_RATE)), _FEWEST_CATCH_ROWS)


@dataclass(frozen=True)
class Stage:
    """What a fault may know of the robot: each vector feature's standard deviation, and which of them may fail."""

    spaces: Spaces
    spreads: Array
    features: Array
    commands_are_targets: bool = False
    """Whether most commands are targets that a reading follows, and not torques."""

    @classmethod
    def of(cls, spaces: Spaces, episodes: Sequence[Steps]) -> "Stage":
        if not (keys := vector_keys(spaces)):
            return cls(spaces, np.zeros(0), np.zeros(0, int))
        spreads, periods = (
            np.concatenate([features(steps, keys) for steps in episodes]).std(0, dtype=float),
            feature_periods(spaces),
        )
        spreads = np.where(periods > 0, np.minimum(spreads, periods / 8), spreads)
        runs = [(features(steps[1:], keys), steps["action"][1:]) for steps in episodes if len(steps) > _SHORTEST_RUN]
        followed = set(find_drivers(spaces, runs).command) - {-1} if runs else set()
        return cls(spaces, spreads, np.flatnonzero(spreads), 2 * len(followed) >= len(spaces.actions.low))

    @property
    def rate(self) -> float:
        return self.spaces.rate or ASSUMED_RATE

    def window(self, steps: Steps) -> int:
        """The rows in which a fault must be caught. Its onset lies at least as far from either end of the episode."""
        return max(1, min(catch_rows(self.rate), len(steps) // 3))


class Staged(NamedTuple):
    """`steps` replace an episode's from row `onset` on, for one window. `region` marks the changed pixels, if any.

    Changed frames are not yet compressed as the wire would, since most trials end after a few.
    """

    onset: int
    steps: Steps
    key: str | None
    feature: str | None = None
    region: Array | None = None
    kind: str | None = None
    """The finding's kind, for a fault that only its kind can name."""


Fault: TypeAlias = Callable[[Stage, Steps, np.random.Generator], Staged | None]
"""Chooses where and when to strike in one episode, or gives None if it cannot."""


def known_faults(tables: Sequence[str] = FAULT_TABLES) -> Mapping[str, Fault]:
    return {name: fault for table in tables for name, fault in resolve_name(table).items()}
