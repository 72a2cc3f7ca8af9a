"""Fitting the halting rule to nominal scores: a quarter gives the references, and the rest the threshold."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.detection.budget import Budget, maxima_needed, rank, rate_interval, threshold
from offmap_models.detection.cusum import CUSUM, ONE_STEP, Sum, average, paths
from offmap_models.detection.limits import fit_limits
from offmap_models.detection.surprise import Reference, Signals, fit_references

_LONGEST_BLOCK = 200
_FEWEST_STREAM_ROWS = 2000
_FEWEST_WHOLE_EPISODES = 40
_FEWEST_OWN_BLOCKS = 12
_WARNING_FACTOR = 10
# Something gone, or a sensor that has stopped, can make a world easier to predict: the last one watches for that.
_AVERAGES = (average(8), average(64), average(64, sign=-1))
# An average that the usual episode ends too soon to fill would mostly measure an episode's length.
_SPANS_AN_EPISODE = 3
# A stream's blocks are not independent, and a short one shows too little of how far a slow average wanders.
_SPANS_A_STREAM = 150


@dataclass(frozen=True)
class Thresholds:
    """The fitted rule. The halting statistic is the largest of all sums, each times its `weights[sum][channel]`.

    The threshold came from `blocks` maxima over `block_rows` rows each, on average.
    """

    references: list[Reference]
    sums: list[Sum]
    weights: list[list[float]]
    threshold: float
    warning_level: float
    budget: Budget
    blocks: int
    block_rows: float

    @property
    def _rate(self) -> float:
        return self.budget.rate_per_block(self.block_rows)

    @property
    def estimated(self) -> bool:
        return rank(self.blocks, self._rate) > self.blocks

    @property
    def steps_between_false_halts(self) -> float:
        return self.block_rows / self._rate

    def statistics(self, episodes: Iterable[Array]) -> Iterator[Array]:
        """The halting statistic along each whole episode's channels, [rows, channels]."""
        signals, weights = Signals(self.references), np.array(self.weights)
        for values in episodes:
            yield (paths(self.sums, signals(values, np.arange(len(values)))) * weights).max((1, 2))

    def budget_text(self) -> str:
        if self.budget.false_halt_rate:
            low, high = rate_interval(self.blocks, self._rate)
            return (
                f"halts at most {100 * self._rate:.3g}% of nominal episodes "
                f"(95% interval {100 * low:.2g}-{100 * high:.2g}%, from {self.blocks} episodes)"
            )
        text = f"one false halt in {self.steps_between_false_halts:,.0f} steps"
        seen = f"{self.blocks * self.block_rows:,.0f} steps"
        if self.estimated:
            return f"{text} (an estimate, extrapolated from {seen}: it can be optimistic by 10x or more)"
        low, high = rate_interval(self.blocks, self._rate)
        return f"{text} (95% interval {self.block_rows / high:,.0f}-{self.block_rows / low:,.0f}, from {seen})"


def episodes_needed(rate: float) -> int:
    return maxima_needed(rate) + max(1, math.ceil(maxima_needed(rate) / 3))


def shortfall(lengths: Sequence[int], budget: Budget) -> str | None:
    """Why episodes of these lengths cannot back the budget, if they cannot."""
    if budget.false_halt_rate is None:
        if sum(lengths) >= _FEWEST_STREAM_ROWS:
            return None
        return f"a budget in steps needs {_FEWEST_STREAM_ROWS} nominal steps, but there are {sum(lengths)}"
    needed, count = episodes_needed(budget.false_halt_rate), len(lengths)
    if count >= needed:
        return None
    text = f"a false-halt rate of {budget.false_halt_rate:g} needs {needed} nominal episodes, but there are {count}"
    allowed = math.ceil(1000 / (count - math.ceil(count / 4) + 1)) / 1000
    hint = f"these allow --false-halt-rate {allowed:g}, or " if count > 3 else ""
    return f"{text}: {hint}use --steps-between-false-halts"


def reference_rows(lengths: Sequence[int], budget: Budget) -> list[int]:
    """How many leading rows of each episode go to the references. The others go to the threshold."""
    if problem := shortfall(lengths, budget):
        raise InputError(problem)
    if budget.false_halt_rate is None and not _many_similar(lengths):
        return [length // 4 for length in lengths]
    chosen = set(np.random.default_rng(0).permutation(len(lengths))[: math.ceil(len(lengths) / 4)].tolist())
    return [length if index in chosen else 0 for index, length in enumerate(lengths)]


def _many_similar(lengths: Sequence[int]) -> bool:
    return len(lengths) >= _FEWEST_WHOLE_EPISODES and max(lengths) <= sum(lengths) / 4


def fit_thresholds(
    episodes: Sequence[Array],
    budget: Budget,
    regimes: Sequence[int] | None = None,
    averages: bool = True,
    floors: Array | None = None,
) -> Thresholds:
    """From each nominal episode's channels, [rows, channels].

    With each episode's number in `regimes`, the budget holds in every regime, and not only on average over them.
    """
    split = list(zip(episodes, reference_rows([len(values) for values in episodes], budget), strict=True))
    references = fit_references(
        np.concatenate([values[:head] for values, head in split]),
        np.concatenate([np.arange(head) for _, head in split]),
        floors,
    )
    longest, total = _longest_block(split, budget), sum(len(values) - head for values, head in split)
    longest_span = np.median([len(values) for values in episodes]) / _SPANS_AN_EPISODE if averages else 0
    longest_span = min(longest_span, total / _SPANS_A_STREAM if budget.steps_between_false_halts else math.inf)
    sums, signals = [ONE_STEP, CUSUM, *(each for each in _AVERAGES if each.span <= longest_span)], Signals(references)
    by_regime = defaultdict[int, list[Array]](list)
    for (values, head), regime in zip(split, regimes or [0] * len(split), strict=True):
        if head < len(values):
            run = paths(sums, signals(values, np.arange(len(values))))[head:]
            by_regime[regime] += [block.max(0, initial=0) for block in np.array_split(run, -(-len(run) // longest))]
    peaks = np.concatenate(list(by_regime.values()))
    rate = budget.rate_per_block(total / len(peaks))
    groups = [np.array(own) if len(own) >= _FEWEST_OWN_BLOCKS else peaks for own in by_regime.values()]
    levels, limits = zip(*(fit_limits(sums, group, rate) for group in groups), strict=True)
    weights = max(levels) / np.max(limits, axis=0)
    warning_level = threshold((peaks * weights).max((1, 2)), max(rate, min(0.5, _WARNING_FACTOR * rate)))
    return Thresholds(
        references=references,
        sums=sums,
        weights=weights.tolist(),
        threshold=max(levels),
        warning_level=min(warning_level, max(levels)),
        budget=budget,
        blocks=len(peaks),
        block_rows=total / len(peaks),
    )


def _longest_block(split: Sequence[tuple[Array, int]], budget: Budget) -> int:
    """Whole episodes for a budget in episodes. For one in steps, pieces across which the sums run on."""
    total = sum(len(values) - head for values, head in split)
    if budget.steps_between_false_halts is None:
        return total
    return max(1, int(min(_LONGEST_BLOCK, total / 100, budget.steps_between_false_halts / 10)))
