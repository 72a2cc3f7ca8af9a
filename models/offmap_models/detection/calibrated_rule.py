"""The default halting rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.detection.spec import ScoreSpec
from offmap_models.detection.sums import ONE_STEP, Recursion
from offmap_models.detection.surprise import Signals
from offmap_models.detection.thresholds import Thresholds


class Advanced(NamedTuple):
    """`nearness` to a halt runs from 0 to 1. `ratios` holds each statistic over its limit, [batch, statistics]."""

    memory: Array
    cusum: Array
    nearness: Array
    ratios: Array


class CalibratedRule:
    """A limit for each plain channel and for a few running sums of each other one, all tied to one threshold."""

    name = "cusum"

    def __init__(self, specs: Sequence[ScoreSpec], channels: Sequence[str], thresholds: Thresholds) -> None:
        columns = {spec.name: index for index, spec in enumerate(specs)}
        if missing := [channel for channel in channels if channel not in columns]:
            raise InputError(f"the calibration uses the score {missing[0]}, which this model lacks")
        self._specs, self.thresholds = specs, thresholds
        self._summed = np.array([columns[channels[index]] for index in thresholds.summed], int)
        self._plain = np.array([columns[channels[index]] for index in thresholds.plain], int)
        statistics = np.r_[np.tile(self._summed, len(thresholds.sums)), self._plain]
        self._signals, self._recursion = Signals(thresholds.references), Recursion(thresholds.sums)
        self._weights = thresholds.all_weights()
        self._surprise_weights = 1 / (thresholds.threshold / np.array(thresholds.weights[0]) + ONE_STEP.drift)
        self._shape = (-1, len(thresholds.sums), len(self._summed))
        self.memory_size = len(thresholds.sums) * len(self._summed)
        self.statistic_specs = tuple(specs[column] for column in statistics)
        sums = [f"{specs[column].name}.{kind.name}" for kind in thresholds.sums for column in self._summed]
        self.statistic_names = (*sums, *(specs[column].name for column in self._plain))

    def advance(self, memory: Array, scores: Array, rows: Array) -> Advanced:
        rarest = 0
        if self.memory_size:
            signals = self._signals(scores.take(self._summed, axis=1), rows)
            memory = self._recursion(memory.reshape(self._shape), signals).reshape(memory.shape)
            rarest = np.maximum.reduce(signals[:, 0] * self._surprise_weights, axis=1)
        weighted, threshold = self.weighted(memory, scores, rows), self.thresholds.threshold
        statistic = np.maximum.reduce(weighted, axis=1, initial=0)
        # Most sums are 0 in a nominal step, so agents are also told apart by their surprise in this step alone.
        return Advanced(
            memory, statistic, np.maximum(statistic / threshold, np.minimum(rarest, 0.99)), weighted / threshold
        )

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        sums, statistic, *_ = self.advance(memory, scores, rows)
        return sums, statistic > self.thresholds.threshold

    def weighted(self, sums: Array, scores: Array, rows: Array) -> Array:
        """Each sum and each plain score, on the scale of the threshold."""
        values = np.concatenate([sums, scores.take(self._plain, axis=1)], 1) if len(self._plain) else sums
        return self.thresholds.relaxed(values * self._weights, rows)

    def nominal_highs(self, row: int) -> dict[str, float]:
        """For a summed score, what about one nominal step in a hundred exceeds. For a plain one, its limit."""
        limits = self.thresholds.threshold / self._weights[self.memory_size :]
        highs = [self._signals.tail_start(row, channel) for channel in range(len(self._summed))] + limits.tolist()
        return {
            self._specs[column].name: high for column, high in zip([*self._summed, *self._plain], highs, strict=True)
        }
