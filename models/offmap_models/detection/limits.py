"""One threshold for many sums: each sum's peaks are put on a common scale, and the budget is spent on the largest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.budget import threshold
from offmap_models.detection.cusum import CUSUM, ONE_STEP, Sum

_LOWEST_THRESHOLD = 1.0


class _Tail(NamedTuple):
    """`slack` widens what a few peaks show. `weight` is a generalised Pareto shape: long runs make heavy tails."""

    slack: float
    weight: float


_TAILS = {ONE_STEP: _Tail(0.2, 1e-6), CUSUM: _Tail(5.0, 0.3)}
_AVERAGE_TAIL = _Tail(0.05, 0.1)


def fit_limits(sums: Sequence[Sum], peaks: Array, rate: float) -> tuple[float, Array]:
    """The threshold, and the value that it stands for in each sum, from nominal `peaks`, [blocks, sums, channels].

    Each block is measured against the others alone, as a fresh one will be. Measured against a scale that it had
    helped to fit, it would look milder, and the threshold would be too low.
    """
    slack, weight = np.array([_TAILS.get(each, _AVERAGE_TAIL) for each in sums]).T[..., None]
    ordered = np.sort(peaks if len(peaks) > 1 else peaks.repeat(2, 0), axis=0)[::-1]
    top = min(max(5, len(peaks) // 10), len(ordered) - 2)
    start, next_start = ordered[top], ordered[top + 1]
    # Without a block of the top, its place there goes to the one at the start of the tail.
    excess = (ordered[: top + 1].sum(0) - peaks - top * next_start) / max(top, 1)
    standard = np.where(peaks >= start, (peaks - next_start) / (np.maximum(excess, 0) + slack), 0)
    distances = (np.log1p(weight * standard) / weight).max((1, 2))
    level = max(threshold(distances, rate), _LOWEST_THRESHOLD)
    width = (ordered[:top] - start).sum(0) / max(top, 1) + slack
    # Beyond what the peaks show the tail is taken as exponential, or a strict budget would leave no limit in reach.
    seen = min(level, distances.max())
    return level, start + width * (np.expm1(weight * seen) / weight + level - seen)
