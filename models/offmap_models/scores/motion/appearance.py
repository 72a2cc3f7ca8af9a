"""A rendered picture that changes more in one step, or shows other colours in a place, than any nominal one did.

A world model's errors are large in nominal steps too, wherever chance decides what comes next. These need no model.
"""

from collections.abc import Sequence

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.scores.cameras.per_camera import Camera, per_camera
from offmap_models.scores.cameras.pictures import block_means
from offmap_models.scores.motion.frames import fitting_runs, packed, small, small_run, unpacked
from offmap_models.scores.source import Fit, Outputs, Run

_MARGIN = 8
# The largest nominal change scores this much. A usual one as the scale would let a rare flash raise every limit.
_LARGEST_JUMP, _LEAST_CHANGE = 5.0, 1.0
# The root of 16 pixels: an object that strays a little further than usual covers fewer.
_UNSEEN_FLOOR = 4.0
_KINDS = ("sudden_change", "unfamiliar_object")


def _changes(before: Array, after: Array) -> Array:
    return np.asarray(np.abs(after - before).max(1).astype(np.float32) ** 2)


def _fit(camera: Camera, nominal: Sequence[Run]) -> Fit | None:
    if not (runs := fitting_runs(camera, nominal)):
        return None
    lows, highs, by_place, largest = [], [], [], _LEAST_CHANGE
    for frames in (small_run(camera, run) for run in runs):
        changes = _changes(frames[:-1], frames[1:])
        lows.append(frames.min(0))
        highs.append(frames.max(0))
        by_place.append(changes.max(0, initial=0))
        largest = max(largest, changes.mean((1, 2)).max(initial=0))
    colours = {"lowest": np.min(lows, 0) - _MARGIN, "highest": np.max(highs, 0) + _MARGIN}
    return colours | {"jump": np.array(largest / _LARGEST_JUMP), "changes": np.max(by_place, 0)}


class _Appearance:
    def __init__(self, camera: Camera, fitted: Fit) -> None:
        self._camera, self._fit = camera, fitted
        self.specs = tuple(map(camera.spec, ("jump", "unseen"), (_LARGEST_JUMP, _UNSEEN_FLOOR)))
        self.state_size = fitted["lowest"][0].size

    def _maps(self, state: Array, after: Array, rows: Array) -> Array:
        """Each pixel's part in each score, [batch, specs, height, width]."""
        changes = _changes(unpacked(state.reshape(after[:, 0].shape)), after) * (rows > 0)[:, None, None]
        unseen = ((after < self._fit["lowest"]) | (after > self._fit["highest"])).any(1)
        return np.stack([changes / (self.state_size * self._fit["jump"]), unseen], 1)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        after = small(self._camera.frames(steps))
        jump, unseen = self._maps(state, after, rows).sum((2, 3)).T
        return packed(after).reshape(state.shape).astype(np.float32), np.c_[jump, np.sqrt(unseen)]

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        parts = self._maps(state, small(self._camera.frames(steps)), rows)[:, index]
        # Otherwise a bright thing that always moves would get the blame for any jump.
        usual = 1 if index else self._fit["changes"] + _MARGIN**2
        pixel = self._camera.pixel(block_means(parts / usual, 2)[0])
        return Finding(kind=_KINDS[index], key=self._camera.name, pixel=pixel, first_step=int(rows[0]))


fit, load = per_camera(_fit, _Appearance)
