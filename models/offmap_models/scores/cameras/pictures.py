"""Small measurements of batches of pictures, [batch, height, width, ...]."""

import math
from collections.abc import Iterator

import numpy as np

from offmap.spaces import Array

_THUMBNAIL_PIXELS = 32 * 40
_CELL = 4
_PART = 64


def in_parts(frames: Array) -> Iterator[Array]:
    return (frames[start : start + _PART] for start in range(0, len(frames), _PART))


def block_means(values: Array, side: int = _CELL) -> Array:
    """Leaves out the rows and columns that fill no block."""
    side = min(side, *values.shape[1:3])
    height, width = (length // side * side for length in values.shape[1:3])
    if values.dtype == np.uint8 and values.ndim == 4:
        # Three times quicker on a whole frame, and as exact.
        rows = (
            values[:, :height, :width]
            .reshape(len(values), height // side, side, width * values.shape[3])
            .sum(2, dtype=np.uint16)
        )
        cells = rows.reshape(*rows.shape[:2], width // side, side * values.shape[3]).astype(np.float32)
        return np.asarray(cells @ np.tile(np.eye(values.shape[3], dtype=np.float32), (side, 1)) / np.float32(side**2))
    rows = values[:, :height:side, :width].astype(np.float32)
    for offset in range(1, side):
        rows += values[:, offset:height:side, :width]
    return np.asarray(sum(rows[:, :, offset::side] for offset in range(side)) / np.float32(side**2))


def thumbnails(frames: Array) -> Array:
    """About 32x40 pixels, as floats from 1 up, so that they can be divided by."""
    return block_means(frames, max(1, round(math.sqrt(frames.shape[1] * frames.shape[2] / _THUMBNAIL_PIXELS)))) + 1


def grey(pictures: Array) -> Array:
    channels = pictures.shape[-1]
    return np.asarray(pictures @ np.full(channels, 1 / channels, np.float32))


def level(greys: Array) -> Array:
    """Each picture's mean, shaped to divide it by."""
    return np.asarray(greys.mean((1, 2), keepdims=True))


def sharpness(frames: Array) -> Array:
    """Fine detail over coarse detail, which depends on neither the light nor how much is in view."""
    plane = frames[..., frames.shape[3] // 2].astype(np.int16)
    around = plane[:, 2::2, 1:-1] + plane[:, :-2:2, 1:-1] + plane[:, 1:-1:2, 2:] + plane[:, 1:-1:2, :-2]
    fine = np.abs(4 * plane[:, 1:-1:2, 1:-1] - around).mean((1, 2))
    sparse = plane[:, ::4, ::4]
    coarse = np.abs(np.diff(sparse, axis=1)).mean((1, 2)) + np.abs(np.diff(sparse, axis=2)).mean((1, 2))
    return np.asarray((fine + 0.01) / (coarse + 0.01))


def texture(greys: Array) -> Array:
    """The mean gradient in each cell."""
    return block_means(np.hypot(*np.gradient(greys, axis=(1, 2))))


def spread(values: Array, radius: int, combine: np.ufunc) -> Array:
    """With `np.maximum`, the largest value within `radius` of each place. It also takes `np.minimum` and `np.add`."""
    batch, height, width, *rest = values.shape
    # With a neutral border between rows and between pictures, each shift is one pass over contiguous memory.
    neutral = {"maximum": -np.inf, "minimum": np.inf, "add": 0}[combine.__name__]
    padded = np.full((batch, height + radius, width + radius, *rest), neutral, values.dtype)
    padded[:, :height, :width], flat = values, padded.ravel()
    for stride in (padded[0, 0].size, math.prod(rest)):
        source = flat.copy()
        for offset in range(stride, stride * radius + 1, stride):
            combine(flat[offset:], source[:-offset], out=flat[offset:])
            combine(flat[:-offset], source[offset:], out=flat[:-offset])
    return padded[:, :height, :width]


def flow(before: Array, after: Array) -> Array:
    """How far each cell of grey pictures moved, as [batch, cells * 2] (Lucas and Kanade 1981)."""
    (dy, dx), change = np.gradient((before + after) / 2, axis=(1, 2)), after - before
    yy, xy, xx, y, x = (block_means(product) for product in (dy * dy, dx * dy, dx * dx, dy * change, dx * change))
    # The added term keeps cells with no texture at rest.
    yy, xx = yy + 2e-3, xx + 2e-3
    moves = np.stack([xy * x - xx * y, xy * y - yy * x], 3) / (yy * xx - xy * xy)[..., None]
    return np.asarray(moves.reshape(len(moves), math.prod(moves.shape[1:])))
