"""For work cycles that are too short for the joints' regressions: the readings of the most alike nominal moments.

A moment is a few rows of readings and commands. The further its neighbours were from their own, the less it counts.
"""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.regression import spreads, squared_distances
from offmap_models.detection.accumulators import Accumulator
from offmap_models.scores.features import LEAST_NOISE, feature_keys, feature_names, feature_periods
from offmap_models.scores.joints.readings import SLOW, spread_within
from offmap_models.scores.predictor import Label, PlottedScores, Residuals
from offmap_models.scores.source import Fit, Outputs, Run

_ROWS_A_MOMENT, _NEIGHBOURS = 3, 8
_MOST_MOMENTS, _MOST_VALUES = 4000, 1_000_000


def _signals(prediction: Outputs) -> Array:
    return np.concatenate([prediction["observed"], prediction["action_code"]], 1)


def _nearest(moments: Array, known: Array, skip: int = 0) -> Array:
    return np.argsort(squared_distances(moments, known), axis=1)[:, skip : skip + _NEIGHBOURS]


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit:
    runs, count = [_signals(run.prediction) for run in nominal if len(run.steps) > 1], len(feature_keys(spaces))
    signals = np.concatenate(runs)
    # A reading that changes as slowly as a temperature tells only which day it is.
    used = spread_within(runs) > SLOW * signals.std(0)
    used[:count] &= feature_periods(spaces) == 0
    mean, weights = signals.mean(0), used / spreads(signals)
    ages = [np.maximum(np.arange(1, len(run))[:, None] - np.arange(_ROWS_A_MOMENT), 0) for run in runs]
    moments = np.concatenate([(run[rows] - mean) * weights for run, rows in zip(runs, ages, strict=True)])
    most = min(_MOST_MOMENTS, _MOST_VALUES // moments[0].size)
    moments = moments.reshape(len(moments), -1)[np.random.default_rng(0).permutation(len(moments))[:most]]
    errors = moments - moments[_nearest(moments, moments, skip=1)].mean(1)
    distances = np.linalg.norm(errors, axis=1)
    return {
        "mean": mean,
        "weights": weights,
        "moments": moments,
        "sparseness": (distances / (np.median(distances) + LEAST_NOISE) + 1) / 2,
        "errors": np.abs(errors[:, :count]).mean(0) + LEAST_NOISE,
    }


class Neighbours:
    name = "cycle"
    accumulators = (Accumulator("unexpected"), Accumulator.averaging("off", 0.4, 2))

    def __init__(self, spaces: Spaces, fitted: Fit) -> None:
        self._fit, self.labels = fitted, list(map(Label, feature_keys(spaces), feature_names(spaces)))
        self.state_size = (_ROWS_A_MOMENT - 1) * len(fitted["mean"])

    def predict(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Residuals:
        fitted, observed, count = self._fit, prediction["observed"], len(self.labels)
        now = (_signals(prediction) - fitted["mean"]) * fitted["weights"]
        moments = np.c_[now, np.where(rows[:, None] > 0, state, np.tile(now, _ROWS_A_MOMENT - 1))]
        state[:], nearest = moments[:, : self.state_size], _nearest(moments, fitted["moments"])
        used = fitted["weights"][:count] > 0
        units = 1 / np.where(used, fitted["weights"][:count], 1)
        expected = fitted["moments"][nearest, :count].mean(1) * units + fitted["mean"][:count]
        scale = fitted["sparseness"][nearest].mean(1, keepdims=True) * fitted["errors"] * units
        return Residuals(np.where(used, expected, observed), observed, scale)


def load(spaces: Spaces, fit: Fit) -> PlottedScores:
    return PlottedScores(Neighbours(spaces, fit))
