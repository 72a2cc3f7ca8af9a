"""One threshold for many statistics: their peaks are put on a common scale, and the budget is spent on the largest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.budget import rank, threshold
from offmap_models.detection.cusum import CUSUM, ONE_STEP, Sum
from offmap_models.detection.spec import ScoreSpec

_LOWEST_THRESHOLD = 1.0
_EXPONENTIAL, _HEAVY = 1e-6, 0.3
# Times the second largest distance. A fresh block seldom lies between that and the largest, so the budget holds.
_LONE_PEAK = 1.5
_POWER_PEAKS, _LEAST_PEAK = (5, 12), 0.03
# A power from so few peaks is rough, so the reach counts up to this many times over.
_CAUTION = 10
# Of the highest peak. Two stray contacts among zeros must not put a joint's limit out of any fault's reach.
_MOST_GROWTH = 12
# Of a tail beyond its score's saturation. One stumble among few peaks would otherwise pass for a heavy one.
_LIGHT_POWER, _ABOVE_THE_TOP = 0.14, 1.25
# A short stream understates how slowly a statistic wanders, and several statistics share the budget.
_WANDER_CAUTION, _FEWEST_FREEDOMS = 3, 2.5


class Tail(NamedTuple):
    """What is assumed of a statistic's largest peaks.

    Their measured width is increased by `slack` and by a `share` of where they start, then multiplied by `leniency`.
    `shape` is that of a generalised Pareto distribution: sums over long runs have heavy tails.
    """

    slack: float
    shape: float = _EXPONENTIAL
    share: float = 0.0
    leniency: float = 1.0


class Limits(NamedTuple):
    """The threshold, the value that it stands for in each statistic, and how far that moves per unit of threshold."""

    threshold: float
    values: Array
    slopes: Array


def tail_of_sum(kind: Sum) -> Tail:
    return {ONE_STEP: Tail(0.2), CUSUM: Tail(5.0, _HEAVY)}.get(kind, Tail(0.05, 0.1))


def tail_of_score(spec: ScoreSpec) -> Tail:
    return Tail(0.3, _HEAVY if spec.heavy_tail else _EXPONENTIAL, 0.05, spec.leniency)


def fit_limits(tails: Sequence[Tail], peaks: Array, rate: float) -> Limits:
    """From nominal `peaks`, [blocks, statistics].

    Each block is measured against the others alone, as a fresh one will be. Measured against a scale that it had
    helped to fit, it would look milder, and the threshold would be too low.
    """
    slack, shape, share, leniency = np.array(tails).T
    ordered = np.sort(peaks if len(peaks) > 1 else peaks.repeat(2, 0), axis=0)[::-1]
    top = min(max(5, len(peaks) // 10), len(ordered) - 2)
    start, next_start = ordered[top], ordered[top + 1]
    slack = slack + share * start
    # When a top peak is left out, the next largest replaces it.
    excess = (ordered[: top + 1].sum(0) - peaks - top * next_start) / max(top, 1)
    standard = np.where(peaks >= start, (peaks - next_start) / (leniency * (np.maximum(excess, 0) + slack)), 0)
    distances = np.log1p(shape * standard) / shape
    largest = np.sort(distances.max(1))
    level = max(threshold(largest, rate), _LOWEST_THRESHOLD)
    levels = np.full(len(shape), level)
    if rank(len(peaks), rate) == len(peaks) > 1:
        # One block sets the level. Heavy tails' limits grow exponentially with it, so spare those it did not reach.
        enough = np.maximum(distances.max(0) + level - largest[-1], max(_LONE_PEAK * largest[-2], _LOWEST_THRESHOLD))
        levels = np.where(shape > _EXPONENTIAL, np.minimum(level, enough), level)
    width = leniency * ((ordered[:top] - start).sum(0) / max(top, 1) + slack)
    # Beyond what the peaks show, a limit grows in a straight line, or a strict budget would leave none in reach.
    seen = np.minimum(levels, largest[-1])
    slopes = width * np.exp(shape * seen)
    return Limits(level, start + width * np.expm1(shape * seen) / shape + slopes * (levels - seen), slopes)


def far_limits(peaks: Array, reach: float, specs: Sequence[ScoreSpec]) -> tuple[Array, Array]:
    """The lowest and highest limits for a budget that reaches `reach` times as far as `peaks`, [blocks, statistics].

    Rare states give a score a tail that falls off as a power, which an exponential would underrate many times over.
    That power is the larger of two of Hill's (1975) estimates from the highest peaks.
    A score that saturates has a highest limit, since under a fault it levels off too, and might never reach more.
    """
    if reach <= 1 or len(peaks) <= max(_POWER_PEAKS):
        return np.zeros(len(specs)), np.full(len(specs), np.inf)
    logs = np.log(np.sort(peaks, axis=0)[::-1] + _LEAST_PEAK)
    power = np.max([logs[:count].mean(0) - logs[count] for count in _POWER_PEAKS], axis=0)
    log_reach, top = np.log(reach * min(reach, _CAUTION)), np.exp(logs[0])
    saturations = np.array([spec.saturation or np.inf for spec in specs])
    highest = np.maximum(saturations * np.exp(_LIGHT_POWER * log_reach), _ABOVE_THE_TOP * top)
    most = np.where(np.isfinite(highest), highest, _MOST_GROWTH * top)
    lowest = np.exp(np.minimum(logs[0] + power * log_reach, np.log(most)))
    return np.maximum(lowest, [spec.far_floor for spec in specs]), highest


def sum_ceilings(tails: Sequence[Tail], peaks: Array, reach: float) -> Array:
    """The highest limits for sums, if a budget reaches `reach` times as far as the `peaks`, [blocks, statistics].

    One odd block can lift the shared level so far that no fault reaches any limit. So each sum also follows its own
    highest peaks outward, with an equal share of the budget.
    """
    count = max(_POWER_PEAKS)
    if reach <= 1 or len(peaks) <= count or not tails:
        return np.full(len(tails), np.inf)
    ordered = np.sort(peaks, axis=0)[::-1]
    widths = np.maximum(ordered[:count].mean(0) - ordered[count], [tail.slack for tail in tails])
    return np.asarray(ordered[0] + widths * np.log(reach * len(tails)))


def wander_limits(peaks: Array, rate: float) -> Array:
    """The lowest limits for statistics that wander slowly, from `peaks` in order of time, [blocks, statistics].

    A stream holds few independent values of such a statistic, so its spread is uncertain, as in Student's t.
    """
    from scipy.signal import fftconvolve
    from scipy.special import stdtrit

    if not peaks.size:
        return np.zeros(peaks.shape[1])
    centred = peaks - peaks.mean(0)
    products = fftconvolve(centred, centred[::-1], axes=0)[len(peaks) - 1 :]
    correlations = products[1:] / (products[0] + _EXPONENTIAL)
    blocks_a_value = 1 + 2 * (correlations * np.cumprod(correlations > 0, axis=0)).sum(0)
    freedom = np.maximum(len(peaks) / blocks_a_value / _WANDER_CAUTION, _FEWEST_FREEDOMS)
    return np.asarray(peaks.mean(0) - peaks.std(0) * stdtrit(freedom, rate / _WANDER_CAUTION))
