"""What the motion scores look at: two small frames in a row, and the action between them."""

from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.scores.cameras.pictures import block_means

_SIDE = 32
_SHIFTS = np.array([0, 8, 16], np.int32)


class Moves(NamedTuple):
    """One entry for each step of a run, or for each agent of a batch. A `paused` step counts for nothing."""

    before: Array
    after: Array
    actions: Array
    paused: Array
    rows: Array


def small(frames: Array) -> Array:
    """[batch, 3, about 32, about 32], in whole grey levels."""
    colours = frames[..., np.linspace(0, frames.shape[3] - 1, 3).astype(int)] if frames.shape[3] != 3 else frames
    means = block_means(colours, max(1, min(frames.shape[1:3]) // _SIDE))
    return np.ascontiguousarray(means.transpose(0, 3, 1, 2), np.int16)


def packed(smalls: Array) -> Array:
    """A pixel's three bytes as one number, which a float32 holds exactly."""
    return np.asarray(smalls[:, 0] | smalls[:, 1].astype(np.int32) << 8 | smalls[:, 2].astype(np.int32) << 16)


def unpacked(values: Array) -> Array:
    return np.asarray(values.astype(np.int32)[:, None] >> _SHIFTS[:, None, None] & 255, np.int16)


def band_starts(length: int, bands: int) -> Array:
    return np.arange(bands) * length // bands


def averaged(values: Array, share: float) -> Array:
    """The running average along the first axis that `kept += share * (value - kept)` gives from zero."""
    from scipy.signal import lfilter

    return np.asarray(lfilter([share], [1, share - 1], values, axis=0), np.float32)
