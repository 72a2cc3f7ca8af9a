"""Finding the few calibration episodes that are far from all the others. They would raise every limit."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.limits import Tail

_LARGEST_SHARE = 0.15
_FEWEST_EPISODES = 7
# Nominal tails are heavy too, so the margin is wide.
_MARGIN = 3.0
_SLACKS = 3.0
# An average stays high for a few of its spans after a brief event.
_FEWEST_ROWS, _FEWEST_SPANS = 20, 4
_MOST_OF_THE_END, _MUCH_OF_THE_EPISODE = 0.8, 0.4


def outliers(tails: Sequence[Tail], peaks: Array) -> tuple[list[int], Array]:
    """From [episodes, statistics]: the largest group of episodes that each have a peak several times that of all the
    rest, and the highest peaks of the rest.
    """
    slack = _SLACKS * np.array([tail.slack for tail in tails])
    order = np.argsort(-(peaks / (np.quantile(peaks, 0.75, axis=0) + slack)).max(1))
    ranked = peaks[order]
    # Row k holds the peaks of all but the first k episodes.
    rest = np.maximum.accumulate(ranked[::-1], axis=0)[::-1] + slack
    for count in range(int(_LARGEST_SHARE * len(peaks)) if len(peaks) >= _FEWEST_EPISODES else 0, 0, -1):
        if (ranked[:count] > _MARGIN * rest[count]).any(1).all():
            return sorted(order[:count].tolist()), rest[count]
    return [], rest[0]


def lasts(statistics: Array, rest: Array, spans: Array) -> bool:
    """Whether an outlier was a fault, from its `statistics`, [rows, statistics], and the highest peaks of the `rest`.

    A fault goes on to the episode's end, or for much of it. What passes, like a contact or a limit stop, is nominal.
    """
    beyond = statistics > _MARGIN * rest
    needed = np.maximum(_FEWEST_ROWS, _FEWEST_SPANS * spans)
    at_the_end = (beyond * (np.arange(len(beyond))[::-1, None] < needed)).sum(0) >= _MOST_OF_THE_END * needed
    return bool((at_the_end | (beyond.sum(0) >= np.maximum(needed, _MUCH_OF_THE_EPISODE * len(beyond)))).any())
