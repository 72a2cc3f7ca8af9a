"""The default halting rule."""

from collections.abc import Sequence

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.detection.blame import Blame
from offmap_models.detection.cusum import Recursion
from offmap_models.detection.surprise import Signals
from offmap_models.detection.thresholds import Thresholds

# Noise raises all patches about alike. One strange object raises its own far more than the others.
_EVEN_RATIO = 10


class CalibratedRule:
    """A few running sums for each channel, and one threshold for the largest."""

    name = "cusum"

    def __init__(self, names: Sequence[str], channels: Sequence[str], thresholds: Thresholds) -> None:
        if missing := [channel for channel in channels if channel not in names]:
            raise InputError(f"the calibration uses the score {missing[0]}, which this model lacks")
        self._channels, self._thresholds = channels, thresholds
        self._columns = np.array([names.index(channel) for channel in channels])
        self._signals, self._recursion = Signals(thresholds.references), Recursion(thresholds.sums)
        self._weights = np.ravel(thresholds.weights)
        self._shape = (-1, len(thresholds.sums), len(channels))
        of_patches = [
            name.endswith((".post_worst", ".post_local")) and name != "features.post_worst" for name in channels
        ]
        self._undrawable = np.outer([each.gain > 0 for each in thresholds.sums], of_patches).ravel()
        self.memory_size = len(self._weights)

    def advance(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        """The next memories, and the halting statistic."""
        signals = self._signals(scores.take(self._columns, axis=1), rows)
        sums = self._recursion(memory.reshape(self._shape), signals).reshape(memory.shape)
        return sums, np.maximum.reduce(sums * self._weights, axis=1)

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        sums, statistic = self.advance(memory, scores, rows)
        return sums, statistic > self._thresholds.threshold

    def blame(self, memory: Array, scores: Array, row: int) -> Blame:
        weighted = memory * self._weights
        culprit = self._culprit(weighted, scores)
        which, channel = divmod(culprit, len(self._channels))
        kind, name = self._thresholds.sums[which], self._channels[channel]
        figures = f"(cusum {weighted.max():.1f}, threshold {self._thresholds.threshold:.1f})"
        if kind.signal == "level":
            ratio, rising = np.exp(memory[culprit] * np.sign(kind.gain)), kind.gain > 0
            size = f"{ratio:.1f}x" if rising else f"only {ratio:.2f}x"
            finding = f"has averaged {size} its usual size over about {kind.span} steps"
            return Blame(name, f"{finding} {figures}", is_error=rising)
        value, usual = scores[self._columns[channel]], self._signals.tail_start(row, channel)
        if kind.keep and value < 2 * usual:
            now = f"{value:.3g} against a nominal high of {usual:.3g}"
            return Blame(name, f"has been high for many steps, and is {now} {figures}")
        size = f"{value / usual:.1f}x" if 0 < usual > value / 1000 else "far above"
        return Blame(name, f"is {value:.3g}, {size} its nominal high of {usual:.3g} {figures}")

    def _culprit(self, weighted: Array, scores: Array) -> int:
        """The largest sum, unless that may be a side effect of a patch that the model cannot draw."""
        largest, undrawable = int(weighted.argmax()), np.where(self._undrawable, weighted, 0)
        name, values = self._channels[largest % len(self._channels)], scores[self._columns]
        if name.endswith(".post_least"):
            worst = values[self._channels.index(name.removesuffix("least") + "worst")]
            side_effect = worst > _EVEN_RATIO * values[self._channels.index(name)]
        else:
            side_effect = ".post_" not in name and ".linear_" not in name
        return int(undrawable.argmax()) if side_effect and undrawable.max() > self._thresholds.threshold else largest
