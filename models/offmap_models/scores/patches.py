"""How an image is cut into patches, and how wrong each of them usually is."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array

# Small enough for a key in a grid world to fill one, and large enough to average out a pixel's noise.
PATCH_SIDE = 4
_HIGH = 0.999
# Without a floor, the rare nominal episode that strays into an untouched corner would set the threshold.
_FLOOR, _GREY_LEVELS = 0.1, 0.01
_PIXEL_ROUNDING = 0.5


def patch_weights(length: int) -> Array:
    """[patches, length]: each row averages one patch along one axis. A remainder is spread over the patches."""
    patches = max(1, length // PATCH_SIDE)
    members = np.arange(length) * patches // length == np.arange(patches)[:, None]
    weights: Array = (members / members.sum(1, keepdims=True)).astype(np.float32)
    return weights


def fit_patch_scales(errors: Array) -> list[float]:
    """Each patch's nominal high, from its errors, [rows, patches]."""
    highs = np.quantile(errors, _HIGH, axis=0)
    scales: list[float] = (highs + _FLOOR * highs.max() + _GREY_LEVELS).tolist()
    return scales


def score_floors(names: Sequence[str]) -> Array:
    """Without noise, the best patch is off by a hundredth of a grey level, and doubling that means nothing."""
    return np.where([name.endswith(".post_least") for name in names], _PIXEL_ROUNDING, -np.inf)


def per_pixel(values: Array, height: int, width: int) -> Array:
    """From one value for each patch."""
    down, across = patch_weights(height) > 0, patch_weights(width) > 0
    spread: Array = down.T @ values.reshape(len(down), -1) @ across
    return spread
