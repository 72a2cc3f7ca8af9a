"""Residuals of vector keys, standardised by their nominal size, and the linear one-step predictor."""

from dataclasses import dataclass, field

import numpy as np

from offmap.spaces import Array, Spaces, Steps

_RIDGE = 1e-6
_USUAL_SHARE = 0.97
_REFITS = 4


@dataclass(frozen=True)
class FeatureFit:
    """What calibration learns about the vector keys.

    `scales` holds each feature's nominal error for the `prior`, `post` and `linear` predictions.
    `linear` maps [x_{t-1}, a_{t-1}, 1] to x_t - x_{t-1}. An adapted model has such a law for each regime, the
    further ones in `others`, since a single one fitted across regimes would be exact in none.
    `repeat_rates` says how often each feature repeats its last value exactly.
    """

    scales: dict[str, list[float]]
    linear: list[list[float]]
    repeat_rates: list[float] = field(default_factory=list, kw_only=True)
    others: list["FeatureFit"] = field(default_factory=list)


def vector_keys(spaces: Spaces) -> list[str]:
    return [name for name, key in spaces.observations.items() if key.kind == "vector"]


def feature_names(spaces: Spaces) -> list[str]:
    keys = {name: spaces.observations[name] for name in vector_keys(spaces)}
    return [key.names[i] if key.names else f"{name}[{i}]" for name, key in keys.items() for i in range(key.width)]


def features(steps: Steps, keys: list[str]) -> Array:
    observation = steps["observation"]
    return np.concatenate([observation[name] for name in keys], axis=1)


def predict_linear(weights: Array, previous: Array, action: Array) -> Array:
    predicted: Array = previous + np.concatenate([previous, action], axis=1) @ weights[:-1] + weights[-1]
    return predicted


def fit_features(observed: Array, previous: Array, action: Array, decoded: dict[str, Array]) -> FeatureFit:
    """From nominal rows, none of them a row 0. `decoded` holds the world model's predictions, by side."""
    observed, previous = observed.astype(np.float64), previous.astype(np.float64)
    # An exactly predicted feature must not turn float32 rounding into an alarm.
    floor = 1e-4 * observed.std(0) + 1e-5 * np.abs(observed).max(0) + 1e-9
    weights = _trimmed_ridge(np.c_[previous, action], observed - previous, floor)
    predictions = decoded | {"linear": predict_linear(weights, previous, action)}
    scales = {side: _usual_size(predicted - observed, floor).tolist() for side, predicted in predictions.items()}
    return FeatureFit(scales, weights.tolist(), repeat_rates=(observed == previous).mean(0).tolist())


def _usual_size(errors: Array, floor: Array) -> Array:
    size: Array = np.maximum(np.quantile(np.abs(errors), _USUAL_SHARE, axis=0), floor)
    return size


def _trimmed_ridge(inputs: Array, targets: Array, floor: Array) -> Array:
    """Refitted without its worst rows, so that rare contacts and limits do not blur a law that otherwise holds."""
    weights = _ridge(inputs, targets)
    for _ in range(_REFITS):
        errors = inputs @ weights[:-1] + weights[-1] - targets
        worst = (np.abs(errors) / _usual_size(errors, floor)).max(1)
        kept = worst <= np.quantile(worst, _USUAL_SHARE)
        weights = _ridge(inputs[kept], targets[kept])
    return weights


def _ridge(inputs: Array, targets: Array) -> Array:
    """Weights with the intercept last. Inputs are standardised, so the penalty does not depend on units."""
    mean, deviation = inputs.mean(0), inputs.std(0)
    deviation[deviation <= 1e-7 * np.abs(mean)] = np.inf
    standard = (inputs - mean) / deviation
    gram = standard.T @ standard + _RIDGE * len(inputs) * np.eye(inputs.shape[1])
    slopes = np.linalg.solve(gram, standard.T @ (targets - targets.mean(0))) / deviation[:, None]
    return np.vstack([slopes, targets.mean(0) - mean @ slopes])
