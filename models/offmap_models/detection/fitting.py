"""Fitting the halting rule to the scores of nominal episodes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.detection.budget import Budget, shortfall, threshold
from offmap_models.detection.cusum import CUSUM, ONE_STEP, Sum, average
from offmap_models.detection.limits import (
    far_limits,
    fit_limits,
    sum_ceilings,
    tail_of_score,
    tail_of_sum,
    wander_limits,
)
from offmap_models.detection.outliers import lasts, outliers
from offmap_models.detection.spec import ScoreSpec
from offmap_models.detection.surprise import Reference, Signals, fit_references
from offmap_models.detection.thresholds import Thresholds, statistic_paths

_LONGEST_BLOCK = 200
_FEWEST_OWN_BLOCKS = 12
_WARNING_FACTOR = 10
_REFERENCE_FOLDS = 4
_AVERAGES = (average(8), average(64))
# An average that the usual episode ends too soon to fill would mostly measure an episode's length.
_SPANS_AN_EPISODE = 3
# A stream's blocks are not independent, and a short one shows too little of how far a slow average wanders.
_SPANS_A_STREAM = 200
# A stream is searched for outliers in stretches of about this many rows.
_STRETCH_ROWS = 1000
_ABOVE_RARE_EVENTS = 2.0


class _Block(NamedTuple):
    episode: int
    rows: slice


class _Outlier(NamedTuple):
    """`rest` holds the highest peaks of the episodes that are no outliers."""

    blocks: list[int]
    lasts: bool
    rest: Array


class FittedRule(NamedTuple):
    """By episode and rows: the `faults` that were kept from setting limits, and the `rare` events that raised some."""

    thresholds: Thresholds
    faults: Sequence[tuple[int, slice]]
    rare: Sequence[tuple[int, slice]]


def fit_rule(
    episodes: Sequence[Array],
    budget: Budget,
    specs: Sequence[ScoreSpec] | None = None,
    regimes: Sequence[int] | None = None,
    averages: bool = True,
) -> FittedRule:
    """From each episode's channels, [rows, channels], which are all summed unless their `specs` say otherwise.

    With each episode's number in `regimes`, the budget holds in every regime, and not only on average over them.
    """
    lengths = [len(values) for values in episodes]
    if problem := shortfall(lengths, budget):
        raise InputError(problem)
    specs = specs or [ScoreSpec(str(index), summed=True) for index in range(episodes[0].shape[1])]
    channels = _Channels(episodes, specs, _choose_sums(lengths, budget, averages))
    blocks, regimes = _blocks(lengths, budget), regimes or [0] * len(episodes)
    groups = defaultdict[int, list[int]](list)
    for index, block in enumerate(blocks):
        groups[regimes[block.episode]].append(index)
    peaks = channels.peaks(blocks, set())
    found = [each for own in groups.values() for each in _outlying(channels, blocks, own, peaks)]
    if bad := {index for each in found if each.lasts for index in each.blocks}:
        peaks = channels.peaks(blocks, bad)
    block_rows, summed = sum(lengths) / len(blocks), len(channels.sums) * len(channels.summed)
    rate, least, usual = budget.rate_per_block(block_rows), channels.least_limits, np.median(peaks, axis=0)
    most = np.full_like(least, np.inf)
    if budget.steps_between_false_halts:
        nominal, reach = np.delete(peaks, list(bad), axis=0), 1 / (rate * len(blocks))
        far, most[summed:] = far_limits(nominal[:, summed:], reach, [specs[index] for index in channels.plain])
        least[summed:] = np.max([least[summed:], far, wander_limits(nominal[:, summed:], rate)], axis=0)
        # Beside plain scores, high limits on the sums blind nothing, and they keep the budget safer.
        if not channels.plain:
            # An average's blocks depend on each other, so its highest peaks say too little.
            surprises = sum(kind.signal == "surprise" for kind in channels.sums) * len(channels.summed)
            most[:surprises] = sum_ceilings(channels.tails[:surprises], nominal[:, :surprises], reach)
    for each in found:
        beyond = each.lasts | (peaks[each.blocks] > each.rest)
        # A passing event raises the limits of the statistics that it reached, and no others.
        least = least if each.lasts else np.maximum(least, (_ABOVE_RARE_EVENTS * peaks[each.blocks] * beyond).max(0))
        # Usual peaks stand in for an outlier's, so that it still counts as an episode and the budget stays backed.
        peaks[each.blocks] = np.where(beyond, usual, peaks[each.blocks])
    fits = [
        fit_limits(channels.tails, peaks[own] if len(own) >= _FEWEST_OWN_BLOCKS else peaks, rate)
        for own in groups.values()
    ]
    level = max(fit.threshold for fit in fits)
    limits = np.minimum(np.max([least, *(fit.values for fit in fits)], axis=0), most)
    weights = level / limits
    warning_level = threshold((peaks * weights).max(1), max(rate, min(0.5, _WARNING_FACTOR * rate)))
    thresholds = Thresholds(
        references=channels.references([block for index, block in enumerate(blocks) if index not in bad]),
        sums=channels.sums,
        weights=weights[:summed].reshape(len(channels.sums), len(channels.summed)).tolist(),
        threshold=level,
        warning_level=min(warning_level, level),
        budget=budget,
        blocks=len(blocks),
        block_rows=block_rows,
        plain=channels.plain,
        plain_weights=weights[summed:].tolist(),
        longest_episode=max(lengths) if budget.false_halt_rate else None,
        growth=(np.max([fit.slopes for fit in fits], axis=0) / limits).tolist() if budget.false_halt_rate else [],
    )
    faults, rare = (
        [_joined(blocks, each.blocks) for each in found if each.lasts == lasting] for lasting in (True, False)
    )
    return FittedRule(thresholds, faults, rare)


def _joined(blocks: Sequence[_Block], stretch: Sequence[int]) -> _Block:
    first, last = blocks[stretch[0]], blocks[stretch[-1]]
    return _Block(first.episode, slice(first.rows.start, last.rows.stop))


class _Channels:
    def __init__(self, episodes: Sequence[Array], specs: Sequence[ScoreSpec], sums: list[Sum]) -> None:
        self.sums, self._episodes = sums, episodes
        self.summed = [index for index, spec in enumerate(specs) if spec.summed]
        self.plain = [index for index, spec in enumerate(specs) if not spec.summed]
        self.tails = [tail_of_sum(kind) for kind in sums for _ in self.summed]
        self.least_limits = np.array([0.0] * len(self.tails) + [specs[index].floor for index in self.plain])
        self.tails += [tail_of_score(specs[index]) for index in self.plain]
        of_sums = [math.inf if kind.keep == 1 else kind.span for kind in sums for _ in self.summed]
        self.spans = np.array(of_sums + [specs[index].span for index in self.plain])
        self._floors = np.array([specs[index].floor for index in self.summed])

    def references(self, blocks: Sequence[_Block]) -> list[Reference]:
        values = np.concatenate([self._episodes[episode][rows][:, self.summed] for episode, rows in blocks])
        return fit_references(values, np.concatenate([np.r_[rows] for _, rows in blocks]), self._floors)

    def along(self, block: _Block, signals: Signals) -> Array:
        """[rows, statistics]."""
        values = self._episodes[block.episode][block.rows]
        return statistic_paths(self.sums, signals(values[:, self.summed], np.r_[block.rows]), values[:, self.plain])

    def peaks(self, blocks: Sequence[_Block], left_out: set[int]) -> Array:
        """[blocks, statistics]. Each block's signals come from references that were fitted on other blocks."""
        kept = [(index % _REFERENCE_FOLDS, block) for index, block in enumerate(blocks) if index not in left_out]
        scales = [Signals(self.references([b for own, b in kept if own != fold])) for fold in range(_REFERENCE_FOLDS)]
        by_episode = defaultdict[int, list[int]](list)
        for index, block in enumerate(blocks):
            by_episode[block.episode].append(index)
        peaks = []
        for episode, indices in by_episode.items():
            values, parts = self._episodes[episode], [blocks[index].rows for index in indices]
            signals = [
                scales[index % _REFERENCE_FOLDS](values[rows][:, self.summed], np.r_[rows]) * (index not in left_out)
                for index, rows in zip(indices, parts, strict=True)
            ]
            run = statistic_paths(self.sums, np.concatenate(signals), values[:, self.plain])
            peaks += [run[rows].max(0, initial=0) for rows in parts]
        return np.array(peaks)


def _choose_sums(lengths: Sequence[int], budget: Budget, averages: bool) -> list[Sum]:
    longest_span = float(np.median(lengths)) / _SPANS_AN_EPISODE if averages else 0
    longest_span = min(longest_span, sum(lengths) / _SPANS_A_STREAM if budget.steps_between_false_halts else math.inf)
    return [ONE_STEP, CUSUM, *(each for each in _AVERAGES if each.span <= longest_span)]


def _blocks(lengths: Sequence[int], budget: Budget) -> list[_Block]:
    """Whole episodes for a budget in episodes. For one in steps, pieces across which the sums run on."""
    longest = max(lengths)
    if budget.steps_between_false_halts:
        longest = max(1, int(min(_LONGEST_BLOCK, sum(lengths) / 100, budget.steps_between_false_halts / 10)))
    edges = (np.linspace(0, length, -(-length // longest) + 1).astype(int).tolist() for length in lengths)
    return [_Block(episode, slice(*pair)) for episode, own in enumerate(edges) for pair in pairwise(own)]


def _outlying(channels: _Channels, blocks: Sequence[_Block], indices: list[int], peaks: Array) -> Iterator[_Outlier]:
    """Runs of blocks, each within one episode, that are far from the others."""
    stretches: list[list[int]] = []
    stretch_rows = min(_STRETCH_ROWS, sum(blocks[index].rows.stop - blocks[index].rows.start for index in indices) / 10)
    for index in indices:
        if (
            not blocks[index].rows.start
            or blocks[index].rows.start - blocks[stretches[-1][0]].rows.start >= stretch_rows
        ):
            stretches.append([])
        stretches[-1].append(index)
    numbers, rest = outliers(channels.tails, np.array([peaks[stretch].max(0) for stretch in stretches]))
    if odd := {index for number in numbers for index in stretches[number]}:
        signals = Signals(channels.references([blocks[index] for index in indices if index not in odd]))
        for number in numbers:
            statistics = channels.along(_joined(blocks, stretches[number]), signals)
            yield _Outlier(stretches[number], lasts(statistics, rest, channels.spans), rest)
