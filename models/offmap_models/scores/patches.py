"""How an image is cut into patches."""

import numpy as np

from offmap.spaces import Array

# Small enough for a key in a grid world to fill one, and large enough to average out a pixel's noise.
PATCH_SIDE = 4


def patch_weights(length: int) -> Array:
    """[patches, length]: each row averages one patch along one axis. A remainder is spread over the patches."""
    patches = max(1, length // PATCH_SIDE)
    members = np.arange(length) * patches // length == np.arange(patches)[:, None]
    weights: Array = (members / members.sum(1, keepdims=True)).astype(np.float32)
    return weights


def per_pixel(values: Array, height: int, width: int) -> Array:
    """From one value for each patch."""
    down, across = patch_weights(height) > 0, patch_weights(width) > 0
    spread: Array = down.T @ values.reshape(len(down), -1) @ across
    return spread
