"""What the motion scores look at: two small frames in a row, and the action between them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.scores.cameras.per_camera import Camera, spread_runs
from offmap_models.scores.cameras.pictures import block_means, in_parts
from offmap_models.scores.source import Run

_SIDE, _SHORTEST_SIDE = 32, 16
_MOST_ROWS = 40_000
_SHIFTS = np.array([0, 8, 16], np.int32)


class Moves(NamedTuple):
    """One entry for each step of a run, or for each agent of a batch. A `paused` step counts for nothing."""

    before: Array
    after: Array
    actions: Array
    paused: Array
    rows: Array


def fitting_runs(camera: Camera, nominal: Sequence[Run]) -> list[Run]:
    """Empty for a real camera, which has sources of its own."""
    rendered = not camera.key.content and min(camera.key.shape[:2]) >= _SHORTEST_SIDE
    return list(spread_runs(nominal, _MOST_ROWS)) if rendered else []


def small(frames: Array) -> Array:
    """[batch, 3, about 32, about 32], in whole grey levels."""
    colours = frames[..., np.linspace(0, frames.shape[3] - 1, 3).astype(int)] if frames.shape[3] != 3 else frames
    means = block_means(colours, max(1, min(frames.shape[1:3]) // _SIDE))
    return np.ascontiguousarray(means.transpose(0, 3, 1, 2), np.int16)


def small_run(camera: Camera, run: Run) -> Array:
    return np.concatenate([small(part) for part in in_parts(camera.frames(run.steps))])


def packed(smalls: Array) -> Array:
    """A pixel's three bytes as one number, which a float32 holds exactly."""
    return np.asarray(smalls[:, 0] | smalls[:, 1].astype(np.int32) << 8 | smalls[:, 2].astype(np.int32) << 16)


def unpacked(values: Array) -> Array:
    return np.asarray(values.astype(np.int32)[:, None] >> _SHIFTS[:, None, None] & 255, np.int16)


def band_starts(length: int, bands: int) -> Array:
    return np.arange(bands) * length // bands
