"""The error of a linear law from [x_{t-1}, a_{t-1}, 1] to x_t - x_{t-1}. In a simulator it is often exact.

An adapted model has a law for each regime, since a single one fitted across regimes would be exact in none.
"""

from collections.abc import Sequence

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.regression import fit_line
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.features import (
    USUAL_SHARE,
    feature_periods,
    likeliest_feature,
    transitions,
    usual_size,
    wrapped,
)
from offmap_models.scores.joints.commands import copied_commands
from offmap_models.scores.source import Fit, Outputs, Run, Traces

_RIDGE = 1e-6
_REFITS = 4
_EXACT = 0.05


def is_exact(spaces: Spaces, nominal: Sequence[Run]) -> bool:
    """For some feature, in the first regime."""
    first = [run for run in nominal if run.regime == nominal[0].regime]
    observed, previous = transitions(first, ["observed", "previous"])
    return bool((fit(spaces, first)["scales"][0] < _EXACT * (observed - previous).std(0)).any())


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit:
    regimes = [[run for run in nominal if run.regime == regime] for regime in sorted({run.regime for run in nominal})]
    samples = [transitions(runs, ["observed", "previous", "action_code"]) for runs in regimes]
    if spaces.actions.kind == "continuous":
        runs = [(run.prediction["observed"][1:], run.steps["action"][1:]) for run in nominal]
        for _, _, action in samples:
            action[:, copied_commands(runs)] = 0
    weights, scales = zip(
        *(fit_law(x, before, action, feature_periods(spaces)) for x, before, action in samples), strict=True
    )
    observed, previous, _ = samples[0]
    return {"weights": np.array(weights), "scales": np.array(scales), "repeat_rates": (observed == previous).mean(0)}


def fit_law(observed: Array, previous: Array, action: Array, periods: Array) -> tuple[Array, Array]:
    """The weights and each feature's nominal error.

    It is refitted without its worst rows, so that rare contacts and limits do not blur a law that otherwise holds.
    """
    inputs, targets = np.c_[previous, action], wrapped(observed - previous, periods)
    kept = np.ones(len(inputs), bool)
    for _ in range(_REFITS + 1):
        weights = fit_line(inputs[kept], targets[kept], _RIDGE)
        errors = inputs @ weights[:-1] + weights[-1] - targets
        scales = usual_size(errors, observed, previous)
        worst = (np.abs(errors) / scales).max(1)
        kept = worst <= np.quantile(worst, USUAL_SHARE)
    return weights, scales


class LinearErrors:
    specs = (ScoreSpec("features.linear_worst", side="linear", statistic="worst", floor=1.0, summed=True),)
    state_size = 0

    def __init__(self, spaces: Spaces, fit: Fit) -> None:
        self._spaces, self._periods, self._repeat_rates = spaces, feature_periods(spaces), fit.get("repeat_rates")
        self._slopes, self._intercepts = fit["weights"][:, :-1], fit["weights"][:, -1:]
        self._scales = fit["scales"][:, None]

    def _errors(self, rows: Array, prediction: Outputs) -> Array:
        """[laws, batch, features]."""
        previous = prediction["previous"]
        moves = np.concatenate([previous, prediction["action_code"]], axis=1) @ self._slopes + self._intercepts
        return np.where(rows[:, None] > 0, wrapped(previous + moves - prediction["observed"], self._periods), 0)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        return state, (np.abs(self._errors(rows, prediction)) / self._scales).max(2, keepdims=True).min(0)

    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        errors = self._errors(rows, prediction)
        deviations = np.abs(errors) / self._scales
        best = deviations.max(2).argmin(0), np.arange(len(rows))
        return Traces(prediction["observed"] + errors[best], np.full_like(errors[0], np.nan), deviations[best])

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        expected, _, deviation = self.trace(None, state, steps, rows, prediction)
        return likeliest_feature(self._spaces, expected[0], deviation[0], self._repeat_rates, int(rows[0]), prediction)


load = LinearErrors
