"""The default halting rule."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.detection.blame import Blame
from offmap_models.detection.spec import ScoreSpec
from offmap_models.detection.sums import ONE_STEP, Recursion
from offmap_models.detection.surprise import Signals
from offmap_models.detection.thresholds import Thresholds

# Noise raises all patches about alike. One strange object raises its own far more than the others.
_EVEN_RATIO = 10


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
        self._specs, self._thresholds = specs, thresholds
        self._summed = np.array([columns[channels[index]] for index in thresholds.summed], int)
        self._plain = np.array([columns[channels[index]] for index in thresholds.plain], int)
        self._columns = np.r_[np.tile(self._summed, len(thresholds.sums)), self._plain]
        self._signals, self._recursion = Signals(thresholds.references), Recursion(thresholds.sums)
        self._weights = thresholds.all_weights()
        self._surprise_weights = 1 / (thresholds.threshold / np.array(thresholds.weights[0]) + ONE_STEP.drift)
        self._shape = (-1, len(thresholds.sums), len(self._summed))
        self.memory_size = len(thresholds.sums) * len(self._summed)
        self.statistic_specs = tuple(specs[column] for column in self._columns)
        sums = [f"{specs[column].name}.{kind.name}" for kind in thresholds.sums for column in self._summed]
        self.statistic_names = (*sums, *(specs[column].name for column in self._plain))

    def advance(self, memory: Array, scores: Array, rows: Array) -> Advanced:
        rarest = 0
        if self.memory_size:
            signals = self._signals(scores.take(self._summed, axis=1), rows)
            memory = self._recursion(memory.reshape(self._shape), signals).reshape(memory.shape)
            rarest = np.maximum.reduce(signals[:, 0] * self._surprise_weights, axis=1)
        weighted, threshold = self.weighted(memory, scores, rows), self._thresholds.threshold
        statistic = np.maximum.reduce(weighted, axis=1, initial=0)
        # Most sums are 0 in a nominal step, so agents are also told apart by their surprise in this step alone.
        return Advanced(
            memory, statistic, np.maximum(statistic / threshold, np.minimum(rarest, 0.99)), weighted / threshold
        )

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        sums, statistic, *_ = self.advance(memory, scores, rows)
        return sums, statistic > self._thresholds.threshold

    def weighted(self, sums: Array, scores: Array, rows: Array) -> Array:
        """Each sum and each plain score, on the scale of the threshold."""
        values = np.concatenate([sums, scores.take(self._plain, axis=1)], 1) if len(self._plain) else sums
        return self._thresholds.relaxed(values * self._weights, rows)

    def nominal_highs(self, row: int) -> dict[str, float]:
        """For a summed score, what about one nominal step in a hundred exceeds. For a plain one, its limit."""
        limits = self._thresholds.threshold / self._weights[self.memory_size :]
        highs = [self._signals.tail_start(row, channel) for channel in range(len(self._summed))] + limits.tolist()
        return {
            self._specs[column].name: high for column, high in zip([*self._summed, *self._plain], highs, strict=True)
        }

    def blame(self, memory: Array, scores: Array, row: int) -> Blame:
        weighted = self.weighted(memory[None], scores[None], np.array([row]))[0]
        culprit = self._culprit(weighted, scores)
        name, value = self._specs[self._columns[culprit]].name, scores[self._columns[culprit]]
        figures = f"(cusum {weighted.max():.1f}, threshold {self._thresholds.threshold:.1f})"
        usual = self.nominal_highs(row)[name]
        if culprit >= self.memory_size:
            return Blame(name, f"is {value:.3g}, above its limit of {usual:.3g} {figures}")
        kind = self._thresholds.sums[culprit // len(self._summed)]
        if kind.signal == "level":
            ratio, rising = np.exp(memory[culprit] * np.sign(kind.gain)), kind.gain > 0
            size = f"{ratio:.1f}x" if rising else f"only {ratio:.2f}x"
            return Blame(name, f"has averaged {size} its usual size over about {kind.span} steps {figures}", rising)
        if kind.keep and value < 2 * usual:
            now = f"{value:.3g} against a nominal high of {usual:.3g}"
            return Blame(name, f"has been high for many steps, and is {now} {figures}")
        size = f"{value / usual:.1f}x" if 0 < usual > value / 1000 else "far above"
        return Blame(name, f"is {value:.3g}, {size} its nominal high of {usual:.3g} {figures}")

    def _culprit(self, weighted: Array, scores: Array) -> int:
        """A plain score if one fired, since those name one joint or camera. Otherwise the largest sum, unless that may
        be a side effect of a patch that the model cannot draw.
        """
        threshold, sums = self._thresholds.threshold, self.memory_size
        naming = [bool(spec.key or spec.statistic) for spec in self.statistic_specs[sums:]]
        if weighted[:sums].max(initial=0) <= threshold < weighted.max() or not sums:
            return sums + int(weighted[sums:].argmax())
        if (plain := weighted[sums:] * naming).max(initial=0) > threshold:
            return sums + int(plain.argmax())
        specs = [self._specs[column] for column in self._columns[:sums]]
        rising = np.repeat([kind.gain > 0 for kind in self._thresholds.sums], len(self._summed))
        of_patches = [bool(spec.key) and spec.side == "post" and spec.statistic in ("worst", "local") for spec in specs]
        undrawable, largest = np.where(rising & of_patches, weighted[:sums], 0), int(weighted[:sums].argmax())
        blamed = specs[largest]
        if blamed.statistic == "least":
            values = {
                (spec.key, spec.side, spec.statistic): value for spec, value in zip(self._specs, scores, strict=True)
            }
            side_effect = values[blamed.key, "post", "worst"] > _EVEN_RATIO * values[blamed.key, "post", "least"]
        else:
            side_effect = blamed.side not in ("post", "linear")
        return int(undrawable.argmax()) if side_effect and undrawable.max() > threshold else largest
