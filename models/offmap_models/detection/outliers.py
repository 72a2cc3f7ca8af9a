"""Finding the few calibration episodes that were not nominal after all. They would set every limit."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.limits import Tail

_LARGEST_SHARE = 0.15
_FEWEST_EPISODES = 7
# Nominal tails are heavy too, and leaving one of their episodes out would break the budget. So the margin is wide.
_MARGIN = 3.0
_SLACKS = 3.0


def outliers(tails: Sequence[Tail], peaks: Array) -> list[int]:
    """The largest group of episodes, each with a peak several times that of all the rest, [episodes, statistics]."""
    if len(peaks) < _FEWEST_EPISODES:
        return []
    slack = _SLACKS * np.array([tail.slack for tail in tails])
    order = np.argsort(-(peaks / (np.quantile(peaks, 0.75, axis=0) + slack)).max(1))
    ranked = peaks[order]
    # Row k holds the peaks of all but the first k episodes.
    rest = np.maximum.accumulate(ranked[::-1], axis=0)[::-1] + slack
    for count in range(int(_LARGEST_SHARE * len(peaks)), 0, -1):
        if (ranked[:count] > _MARGIN * rest[count]).any(1).all():
            return sorted(order[:count].tolist())
    return []
