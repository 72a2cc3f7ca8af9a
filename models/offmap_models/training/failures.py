"""Finding calibration episodes that ended in a failure, such as a fall. Its run-up must not set the limits."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array
from offmap_models.logs.episode import Episode

_RUN_UP_SECONDS, _RUN_UP_ROWS = 2.0, 250
CLEARLY = 1.5
"""A run-up is a failure's if it passes the limits that hold without any run-ups by this factor."""


def early_ends(episodes: Sequence[Episode]) -> list[int]:
    """The episodes that may have failed: a minority that terminated, and got no reward for it."""
    ended = [index for index, episode in enumerate(episodes) if _ends_unrewarded(episode)]
    return ended if 2 * len(ended) <= len(episodes) else []


def before_run_up(scores: Array, rate: float | None) -> Array:
    run_up = round(_RUN_UP_SECONDS * rate) if rate else _RUN_UP_ROWS
    return scores[: max(len(scores) - run_up, len(scores) // 4, 1)]


def _ends_unrewarded(episode: Episode) -> bool:
    if "is_terminal" not in episode.columns or episode.rows < 2:
        return False
    names = ["is_terminal", *(["reward"] if "reward" in episode.columns else [])]
    pieces = list(episode.read(names))
    terminal, *rewards = (
        np.concatenate([rows[name].reshape(len(rows[name]), -1).sum(1) for rows in pieces]) for name in names
    )
    return bool(terminal[-1]) and not any(reward[-1] > reward[1:-1].max(initial=0) for reward in rewards)
