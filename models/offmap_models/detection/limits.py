"""The rule: from the peaks that nominal episodes reached, a limit for each statistic.

1. Faults multiply errors, so peaks are compared by their logarithms. A statistic's `slack` is added first, since
   differences far below it mean nothing.
2. Statistics differ in size and in spread. So each is measured from where its top tenth of peaks starts, in units of
   their mean excess, which is the width of an exponential tail. That puts all of them on one scale.
3. Each episode is measured against the others alone, as a fresh one will be, and keeps its largest distance.
4. One level serves all statistics, so the budget holds however many there are and however they depend on each other.
   It is the conformal rank of those distances (Vovk et al. 2005).
5. One or two odd episodes say little about the statistics that they did not reach. So the rank goes no higher than the
   third largest distance. For a stricter budget, each limit goes on from there along an exponential tail, whose width
   the gaps below that distance give. The same tail serves for budgets that reach beyond the logs.
6. No limit is below what its statistic would get with the whole budget, so odd episodes do count where they were odd.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.budget import rank


@dataclass(frozen=True)
class RuleSettings:
    tail_share: float = 0.1
    """The share of a statistic's peaks that make its tail."""
    fewest_in_tail: int = 5
    least_width: float = 0.15
    """Added to each tail's width, which a few peaks can underrate by chance."""
    anchor: int = 3
    """The level is at most this largest distance."""
    spacings: int = 20
    """At most so many gaps below the anchor, and twice the tail's peaks, give the width of the tail beyond it."""
    lowest_level: float = 1.0
    """Identical episodes are all at a distance of 0, and rounding must not halt the next."""
    earlier_share: float = 2 / 3
    """The budget is tested against time by fitting on this share of the peaks, and replaying the later ones."""
    significance: float = 0.05


class Limits(NamedTuple):
    level: float
    values: Array


def fit_limits(peaks: Array, slack: Array, rate: float, settings: RuleSettings) -> Limits:
    """From `peaks`, [episodes, statistics]. A fresh episode passes some limit with a probability of about `rate`."""
    logs, count = np.log(np.maximum(peaks, 0) + slack, dtype=float), len(peaks)
    ordered = np.sort(logs if count > 2 else logs.repeat(3, 0), axis=0)[::-1]
    size = min(max(settings.fewest_in_tail, int(settings.tail_share * count)), len(ordered) - 2)
    start, width = ordered[size], ordered[:size].mean(0) - ordered[size] + settings.least_width
    # When one of the highest peaks is left out, the next largest takes its place.
    start_without = np.where(logs >= start, ordered[size + 1], start)
    mean_without = (ordered[: size + 1].sum(0) - np.maximum(logs, start)) / size
    distances = ((logs - start_without) / (mean_without - start_without + settings.least_width)).max(1)
    level, beyond = _level(distances, rate, min(2 * size, settings.spacings), settings)
    alone = ordered[max(count - rank(count, rate), 0)] + settings.least_width
    return Limits(
        level + beyond, np.maximum(np.exp(start + level * width) * (1 + beyond * width), np.exp(alone)) - slack
    )


def _level(distances: Array, rate: float, gaps: int, settings: RuleSettings) -> tuple[float, float]:
    """The distance that the episodes show, and how far the budget lies beyond it."""
    ordered, allowed = np.sort(distances)[::-1], rate * (len(distances) + 1)
    anchor = min(max(settings.anchor, math.floor(round(allowed, 9))), max(len(ordered) - 1, 1))
    below = ordered[anchor - 1 :][: gaps + 1]
    # In an exponential tail, the k-th largest gap times k is one more draw of its width (Renyi 1953).
    draws = np.sort(-np.diff(below) * np.arange(anchor, anchor + len(below) - 1))
    # The largest may only divide a few odd episodes from the rest, so it is censored at the next largest.
    count = max(len(draws) - 1, 1)
    width = float(draws.clip(max=draws[:count].max(initial=0)).sum()) / count
    # This tends to width * log(anchor / allowed). It is more for few gaps, since the width is then uncertain.
    beyond = width * count * (max(anchor / allowed, 1) ** (1 / count) - 1)
    return max(float(below[0]), settings.lowest_level), beyond


def drift(peaks: Array, slack: Array, rate: float, settings: RuleSettings) -> Array:
    """Tests the budget against time, on `peaks` in order of time, and gives a factor to widen each limit by.

    If the later episodes halt more often than chance explains, each statistic that halted them may go as far again.
    """
    from scipy.special import bdtrc

    earlier, later = np.split(peaks, [round(settings.earlier_share * len(peaks))])
    if len(earlier) < settings.fewest_in_tail + 2:
        return np.ones(len(slack))
    beyond = (later + slack) / (fit_limits(earlier, slack, rate, settings).values + slack)
    halted = int((beyond > 1).any(1).sum())
    # One odd episode is no drift.
    if halted < 2 or bdtrc(halted - 1, len(later), rate) > settings.significance:
        return np.ones(len(slack))
    return np.asarray(np.maximum(np.sort(beyond, axis=0)[-2], 1))
