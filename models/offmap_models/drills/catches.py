"""From halts to catch rates, delays and false-halt rates. Every interval is at 95%."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import stats

from offmap.spaces import Array
from offmap_models.detection.budget import rank

Interval: TypeAlias = tuple[float, float]
_CONFIDENCE_OF_THE_TEST = 0.999


@dataclass(frozen=True)
class Catches:
    """A catch is a first halt from the onset to a window after it. A halt before the onset is a miss, and `early`.

    `delay` is the mean over the catches; `charged_delay` also counts each miss, as a whole window.
    """

    episodes: int
    caught: float
    caught_interval: Interval
    delay: float | None
    delay_interval: Interval | None
    charged_delay: float
    early: int


@dataclass(frozen=True)
class FalseHalts:
    """On fresh nominal episodes. A correct rule halts more than `false_halts_allowed` once in a thousand runs."""

    nominal_episodes: int
    false_halts: int
    false_halts_allowed: int | None
    false_per_episode: float
    false_per_episode_interval: Interval
    false_per_step: float


def share_interval(hits: int, trials: int) -> Interval:
    interval = stats.binomtest(hits, trials).proportion_ci(method="exact")
    return float(interval.low), float(interval.high)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """A percentile bootstrap over episodes, so that the interval stays within the range of the values."""
    if len(values) < 2:
        return None
    rng = np.random.default_rng(0)
    low, high = stats.bootstrap([values], np.mean, n_resamples=1000, method="percentile", rng=rng).confidence_interval
    return float(low), float(high)


def catches(halts: Sequence[int | None], onsets: Sequence[int], window: int) -> Catches:
    gaps = [halt - onset for halt, onset in zip(halts, onsets, strict=True) if halt is not None]
    delays, count = [gap for gap in gaps if 0 <= gap <= window], len(onsets)
    return Catches(
        episodes=count,
        caught=len(delays) / count,
        caught_interval=share_interval(len(delays), count),
        delay=float(np.mean(delays)) if delays else None,
        delay_interval=mean_interval(delays),
        charged_delay=(sum(delays) + window * (count - len(delays))) / count,
        early=sum(gap < 0 for gap in gaps),
    )


def false_halts_allowed(episodes: int, maxima: int, rate: float) -> int:
    """A calibration's true rate is Beta distributed, so that its count of false halts is beta-binomial."""
    below = rank(maxima, rate)
    return int(stats.betabinom.ppf(_CONFIDENCE_OF_THE_TEST, episodes, maxima + 1 - below, below))


def false_halts(fired: Sequence[Array], allowed: int | None) -> FalseHalts:
    halted, count = sum(bool(each.any()) for each in fired), len(fired)
    per_step = float(np.concatenate(fired).mean())
    return FalseHalts(count, halted, allowed, halted / count, share_interval(halted, count), per_step)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def caught_text(catches: Catches) -> str:
    low, high = catches.caught_interval
    return f"{catches.caught:.0%} ({100 * low:.0f}-{100 * high:.0f})"


def figure(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
