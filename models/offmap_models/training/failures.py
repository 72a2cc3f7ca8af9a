"""Finding calibration episodes that ended in a failure, such as a fall. Its run-up must not set the limits."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array
from offmap_models.logs.episode import Episode

_RUN_UP_SECONDS, _RUN_UP_ROWS = 2.0, 250
_CLEARLY = 1.5


def early_ends(episodes: Sequence[Episode]) -> list[int]:
    """The episodes that may have failed: a minority that terminated, and got no reward for it."""
    ended = [index for index, episode in enumerate(episodes) if _ends_unrewarded(episode)]
    return ended if 2 * len(ended) <= len(episodes) else []


def failed(ends: Sequence[int], peaks: Sequence[float], usual: float) -> list[int]:
    """Which of the early `ends` were failures, from their `peaks` and the highest peak outside all run-ups.

    If most stand out, they all end alike. Otherwise the ending is a nominal one, unless it stands out clearly.
    """
    if 2 * sum(peak > usual for peak in peaks) >= len(ends):
        return list(ends)
    return [index for index, peak in zip(ends, peaks, strict=True) if peak > _CLEARLY * usual]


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
