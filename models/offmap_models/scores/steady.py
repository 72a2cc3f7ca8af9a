"""Readings that nothing commands and that keep their level in a long episode, such as a height or a temperature.

The regressions follow such a reading wherever it creeps. Here it is expected where it has been for the last 30 s.
"""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.accumulators import Accumulator, average, average_path
from offmap_models.scores.features import LEAST_NOISE, feature_keys, feature_names, feature_periods
from offmap_models.scores.joints.commands import drivers_in
from offmap_models.scores.joints.history import gains, stretch
from offmap_models.scores.joints.readings import SLOW
from offmap_models.scores.predictor import Label, PredictorScores, Residuals
from offmap_models.scores.source import Fit, Outputs, Run

# In steps at 30 Hz. A robot may begin anywhere, and has `_SETTLING` steps to reach its level.
_SETTLING, _LEVEL_SPAN, _ERROR_SPAN = 300, 900, 30
# However still a reading kept, it may creep by the product of these, in spreads, as a motor does that warms up.
_LEAST_ERROR, _LEAST_LIMIT = 0.1, 3


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit:
    runs, start = [run.prediction["observed"] for run in nominal], round(_SETTLING * stretch(spaces.rate))
    if np.median(list(map(len, runs))) < 3 * start:
        return {"scales": np.full(len(feature_keys(spaces)), np.inf)}
    settled = [run[start:] - run[start : 2 * start].mean(0) for run in runs if len(run) >= 2 * start]
    errors = [run - average_path(run, gains(spaces.rate, _LEVEL_SPAN)[0]) for run in settled]
    usual, spread = np.median([np.sqrt((each**2).mean(0)) for each in errors], axis=0), np.concatenate(runs).std(0)
    # Nothing is known of a reading that most runs show as a constant.
    steady = (LEAST_NOISE * spread < usual) & (usual < SLOW * spread) & (feature_periods(spaces) == 0)
    watched = steady & (drivers_in(spaces, nominal).command < 0)
    return {"scales": np.where(watched, np.maximum(usual, _LEAST_ERROR * spread), np.inf)}


class Steady:
    name = "steady"

    def __init__(self, spaces: Spaces, fitted: Fit) -> None:
        self.labels, self._scales = list(map(Label, feature_keys(spaces), feature_names(spaces))), fitted["scales"]
        self._start, (self._gain, gain) = _SETTLING * stretch(spaces.rate), gains(spaces.rate, _LEVEL_SPAN, _ERROR_SPAN)
        self.state_size, self.accumulators = len(self.labels), (Accumulator.averaging("strayed", float(gain), 1),)

    def predict(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Residuals:
        observed, age = prediction["observed"], rows[:, None] - self._start
        expected = np.where(age > 0, state, observed)
        state[:] = average(expected, observed, np.maximum(1 / np.maximum(age, 1), self._gain))
        return Residuals(expected, observed, np.broadcast_to(self._scales, observed.shape))


def load(spaces: Spaces, fit: Fit) -> PredictorScores:
    # Another day's level is no error here, so it needs no margin.
    return PredictorScores(Steady(spaces, fit), margin=1, floor=_LEAST_LIMIT)
