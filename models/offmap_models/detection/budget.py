"""From a false-halt budget to a threshold, by split conformal prediction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array

DEFAULT_RATE = 0.01
FEWEST_EPISODES = 4
FEWEST_STREAM_ROWS = 2000
_FEW_LOGS = 10
# Identical episodes tie with the threshold, and rounding must not push half of them over it.
_TIE_MARGIN = 0.01
_SECONDS_A_DAY = 86_400


@dataclass(frozen=True)
class Budget:
    """Either the share of nominal episodes that may be halted, or the mean number of steps between false halts."""

    false_halt_rate: float | None = None
    steps_between_false_halts: float | None = None

    def __post_init__(self) -> None:
        rate, steps = self.false_halt_rate, self.steps_between_false_halts
        if (rate is None) == (steps is None):
            raise InputError("give one budget: a false-halt rate, or the steps or hours between false halts")
        if rate is not None and not 0 < rate < 1:
            raise InputError(f"the false-halt rate must lie between 0 and 1, not {rate}")
        if steps is not None and not 100 <= steps < math.inf:
            raise InputError(f"the steps between false halts must be a number from 100 up, not {steps}")

    def rate_per_block(self, block_rows: float) -> float:
        return self.false_halt_rate or block_rows / (self.steps_between_false_halts or math.inf)


def rank(maxima: int, rate: float) -> int:
    """The threshold is the rank-th smallest of the maxima."""
    return math.ceil(round((maxima + 1) * (1 - rate), 9))


def episodes_needed(rate: float) -> int:
    return max(FEWEST_EPISODES, math.ceil(round(1 / rate, 9)) - 1)


def best_rate(episodes: int) -> float:
    """The lowest rate that this many episodes can back, rounded up to a tenth of a percent."""
    return math.ceil(round(1000 / (episodes + 1), 9)) / 1000


def shortfall(lengths: Sequence[int], budget: Budget) -> str | None:
    """Why episodes of these lengths cannot back the budget, if they cannot."""
    if budget.false_halt_rate is None:
        if sum(lengths) >= FEWEST_STREAM_ROWS:
            return None
        return f"a budget in steps needs {FEWEST_STREAM_ROWS} nominal steps, but there are {sum(lengths)}"
    needed, count = episodes_needed(budget.false_halt_rate), len(lengths)
    if count >= needed:
        return None
    text = f"a false-halt rate of {budget.false_halt_rate:g} needs {needed} nominal episodes, but there are {count}"
    hint = f"these allow --false-halt-rate {best_rate(count):g}, or " if count >= FEWEST_EPISODES else ""
    return f"{text}: {hint}use --steps-between-false-halts"


def default_budget(lengths: Sequence[int]) -> Budget:
    """The default rate, or else the best that the episodes allow. A few long logs get a budget in steps."""
    if len(lengths) < _FEW_LOGS and sum(lengths) >= FEWEST_STREAM_ROWS:
        return Budget(None, sum(lengths))
    return Budget(max(DEFAULT_RATE, best_rate(max(len(lengths), FEWEST_EPISODES))))


def threshold(maxima: Array, rate: float) -> float:
    """The level that a fresh nominal maximum exceeds with probability at most `rate`.

    Beyond what the maxima can show it is only an estimate, from an exponential fitted to their top tenth.
    """
    ordered, count = np.sort(maxima), len(maxima)
    if rank(count, rate) <= count:
        return float(ordered[rank(count, rate) - 1]) + _TIE_MARGIN
    top = max(5, count // 10)
    # The maxima are in units of their own tails' widths, so a narrower tail is chance.
    width = max(1.0, float((ordered[-top:] - ordered[-top - 1]).mean()))
    return float(max(ordered[-top - 1] + width * math.log(top / (count * rate)), ordered[-1])) + _TIE_MARGIN


def rate_interval(maxima: int, rate: float) -> tuple[float, float]:
    """Where the true rate of this one calibration lies, with 95% confidence."""
    from scipy.special import betaincinv

    below = rank(maxima, rate)
    low, high = betaincinv(maxima + 1 - below, below, [0.025, 0.975])
    return float(low), float(high)


def false_halts_per_day(steps_between: float, agents: int, hz: float) -> float:
    return agents * hz * _SECONDS_A_DAY / steps_between
