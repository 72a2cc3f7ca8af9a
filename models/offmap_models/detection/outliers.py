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
_LASTING_SHARE, _END_SHARE = 0.2, 0.03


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


def lasts(beyond: Array) -> bool:
    """Whether an outlier was a fault, given the rows in which it lay beyond all other episodes.

    A fault goes on, or ends the episode. What passes quickly, like a rare contact or a limit stop, is nominal.
    """
    return bool(beyond.mean() > _LASTING_SHARE or beyond[-max(1, round(_END_SHARE * len(beyond))) :].any())
