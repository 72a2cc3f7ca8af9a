"""What a user says about a log that the log does not say itself."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LogLayout:
    """A table's columns, as names or shell patterns. Whatever is left out is chosen by convention.

    `action_timing` says which action a row holds: the one chosen `next`, or the `previous` one, which led to it.
    """

    observation_columns: tuple[str, ...] = ()
    action_columns: tuple[str, ...] = ()
    episode_columns: tuple[str, ...] = ()
    action_timing: Literal["next", "previous"] | None = None
