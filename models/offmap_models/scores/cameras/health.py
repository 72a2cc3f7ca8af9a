"""A camera that is frozen, dark, covered, out of focus or moved, and things that appear or vanish at once."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.detection.accumulators import average, repeat
from offmap_models.scores.cameras import pictures
from offmap_models.scores.cameras.per_camera import Camera, StateFields, per_camera, spread_runs
from offmap_models.scores.source import Fit, Outputs, Run

_FLOOR = 3.0
# What each measure must exceed, whatever the calibration saw. It then scores `_FLOOR`.
_LEAST = {
    "frozen": 0.5,  # seconds of usual motion
    "light": math.log(2),
    "covered": math.log(2.5),  # loss of contrast
    "blurred": math.log(1.4),
    "moved": 0.35,  # thumbnail pixels, roughly
    "sudden": 0.4,
}
_MOST_ROWS = 6000
_SHORTEST_SIDE = 8
_LOOKS_SECONDS, _BACKGROUND_SECONDS, _MOTION_SECONDS, _RECENT_SECONDS = 0.1, 0.1, 0.2, 0.3
_COVERED_SHARE = 0.04


def _looks(frames: Array, small: Array) -> Array:
    """Logs of the brightness, contrast and sharpness."""
    greys = pictures.grey(small)
    brightness = greys.mean((1, 2))
    contrast = pictures.texture(greys).mean((1, 2)) / brightness + 1e-3
    return np.stack([np.log(each) for each in (brightness, contrast, pictures.sharpness(frames))], 1)


def _change(before: Array, after: Array) -> Array:
    """The largest change in any cell, as a share of the brightness."""
    greys = pictures.grey(after)
    return np.asarray(pictures.block_means(np.abs(greys - pictures.grey(before)) / pictures.level(greys)).max((1, 2)))


def _fit(camera: Camera, nominal: Sequence[Run]) -> Fit | None:
    from scipy.optimize import nnls

    if camera.key.content not in ("camera", "depth") or min(camera.key.shape[:2]) < _SHORTEST_SIDE:
        return None
    looks, changes, moves, repeats = [], [], [], [1]
    for run in spread_runs(nominal, _MOST_ROWS):
        frames = camera.frames(run.steps)
        small = np.concatenate([pictures.thumbnails(part) for part in pictures.in_parts(frames)])
        looks.append(_looks(frames[::10], small[::10]))
        changes.append(_change(small[:-1], small[1:]))
        moves.append(np.abs(np.diff(camera.joints(run.steps), axis=0)))
        repeats.extend(np.diff(np.flatnonzero(np.r_[True, changes[-1] > 0, True])))
    change, move = np.concatenate(changes), np.concatenate(moves)
    # Over windows, because a slow camera shows in one step what the joints did in several.
    starts, weights = np.arange(0, len(change), camera.steps_in(_MOTION_SECONDS)), np.zeros(move.shape[1])
    if move.any() and change.any():
        design = np.add.reduceat(np.c_[move, np.ones(len(move))], starts)
        sizes = design.mean(0) + 1e-12
        weights = (nnls(design / sizes, np.add.reduceat(change, starts), maxiter=10_000)[0] / sizes)[:-1]
        weights /= max((move @ weights).mean(), 1e-12)
    return {
        "looks": np.median(np.concatenate(looks), 0),
        "motion": weights,
        "frames_a_second": np.array(camera.rate / np.median(repeats)),
        "unchanged": np.array(0.1 * np.quantile(change[change > 0], 0.75) if change.any() else 0.0),
        # A real sensor's noise never repeats for long. A renderer's picture does whenever nothing moves.
        "noisy": np.array(float(max(repeats) < camera.steps_in(1))),
    }


def _opponents(small: Array) -> Array:
    """Brightness and two colour contrasts, as [batch * 3, height, width]."""
    if small.shape[3] == 3:
        small = small @ np.array([[1 / 3, 2, -1], [1 / 3, 0, 2], [1 / 3, -2, -1]], np.float32)
    return np.moveaxis(small, 3, 1).reshape(-1, *small.shape[1:3])


def _unexplained(before: Array, after: Array, radius: int) -> Array:
    """How far each pixel's colour is from any that was near it, or the reverse. Motion alone leaves this at 0."""
    pair = _opponents(np.concatenate([before, after]))
    low, high = (np.roll(pictures.spread(pair, radius, f), len(pair) // 2, 0) for f in (np.minimum, np.maximum))
    outside = np.maximum(np.maximum(pair - high, low - pair), 0).reshape(2, len(after), -1, *pair.shape[1:])
    return pictures.spread(np.sqrt(outside.max(0).sum(1)), 1, np.add) / 9


def _shift(background: Array, greys: Array) -> Array:
    """The change, over the gradient, that three quarters of the textured cells reach. An arm moves far fewer."""
    gain = np.median((greys / background)[:, ::2, ::2], (1, 2), keepdims=True)
    gradient = (pictures.texture(greys + gain * background) / 2).reshape(len(greys), -1) + 1e-6
    change = pictures.block_means(np.abs(greys - gain * background)).reshape(len(greys), -1)
    textured = gradient >= 0.2 * gradient.mean(1, keepdims=True)
    ratios = np.where(textured, change / (gradient + 0.005 * pictures.level(greys)[:, 0]), np.inf)
    return np.asarray(np.sort(ratios, 1)[np.arange(len(greys)), textured.sum(1) // 4])


class _Measured(NamedTuple):
    state: Array
    measures: dict[str, Array]
    looks: Array
    """This frame's own, less the nominal ones."""
    sudden: Array
    darkened: Array


class _Health:
    def __init__(self, camera: Camera, fit: Fit) -> None:
        self._camera, self._fit = camera, fit
        self.specs = tuple(camera.spec(name, _FLOOR) for name in _LEAST)
        small = pictures.thumbnails(np.zeros((1, *camera.key.shape), np.uint8)).shape[1:]
        self._fields = StateFields(
            last=small,
            background=small[:2],
            recent=small[:2],
            joints=fit["motion"].shape,
            looks=(3,),
            missed=(),
            unchanged=(),
        )
        self.state_size = self._fields.size
        # How many thumbnail pixels a thing may move between two frames.
        self._radius = int(np.clip(round(3 * math.sqrt(30 / fit["frames_a_second"])), 3, 5))

    def _measure(self, state: Array, steps: Steps, rows: Array) -> _Measured:
        camera, fit, state = self._camera, self._fit, state.copy()
        kept, frames, joints = self._fields(state), camera.frames(steps), camera.joints(steps)
        small = pictures.thumbnails(frames)
        greys, looks = pictures.grey(small), _looks(frames, small) - fit["looks"]
        first = (rows == 0) | (kept["last"][:, 0, 0, 0] == 0)
        for name, value in (("last", small), ("background", greys), ("joints", joints), ("looks", looks)):
            kept[name][first] = value[first]

        change = _change(kept["last"], small)
        unchanged = (change <= fit["unchanged"]) & ~first
        motion = np.maximum(np.abs(joints - kept["joints"]) @ fit["motion"], fit["noisy"] * (change == 0))
        # One jump of a joint's reading is that joint's fault, and must not count as seconds of motion.
        kept["missed"][:] = repeat(kept["missed"], np.minimum(motion, 3) / camera.rate, unchanged)
        kept["unchanged"][:] = repeat(kept["unchanged"], 1, unchanged)
        kept["looks"][:] = average(kept["looks"], looks, 1 / camera.steps_in(_LOOKS_SECONDS))
        gain = np.median((small / kept["last"])[:, ::2, ::2], (1, 2), keepdims=True)
        before, level = kept["last"] * gain, small.mean((1, 2), keepdims=True)
        unexplained = _unexplained(before / level, small / level, self._radius)
        # Fast motion leaves some unexplained in frame after frame, but a thing appears only once.
        sudden = unexplained - pictures.spread(kept["recent"], self._radius, np.maximum)
        fading = 1 - 1 / (camera.steps_in(_RECENT_SECONDS) + 1)
        kept["recent"][:] = np.maximum(fading * kept["recent"], unexplained)
        measures = {
            "frozen": kept["missed"],
            "light": np.abs(kept["looks"][:, 0]),
            "covered": -kept["looks"][:, 1],
            "blurred": -kept["looks"][:, 2],
            "moved": _shift(kept["background"], greys),
            "sudden": sudden.max((1, 2)),
        }
        kept["background"][:] = average(kept["background"], greys, 1 / camera.steps_in(_BACKGROUND_SECONDS))
        kept["last"][:], kept["joints"][:] = small, joints
        return _Measured(state, measures, looks, sudden, greys < 0.55 * pictures.grey(before))

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        measured = self._measure(state, steps, rows)
        scores = np.stack([measured.measures[name] * _FLOOR / least for name, least in _LEAST.items()], 1)
        return measured.state, np.maximum(scores, 0)

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        """Names the plainest cause, whichever score fired: a frame that goes dark also changes suddenly."""
        measured, fired, camera = self._measure(state, steps, rows), self.specs[index].statistic, self._camera
        finding = partial(Finding, key=camera.name, first_step=int(rows[0]))
        light, contrast, sharpness = measured.looks[0].tolist()
        if fired == "frozen":
            count = int(self._fields(measured.state)["unchanged"][0])
            return finding(kind="camera_frozen", observed=count / camera.rate, first_step=int(rows[0]) - count + 1)
        if fired == "light" or abs(light) > _LEAST["light"]:
            usual = math.exp(self._fit["looks"][0])
            kind = "camera_dark" if light < 0 else "camera_bright"
            return finding(kind=kind, observed=max(usual * math.exp(light) - 1, 0), expected=usual - 1)
        if fired == "covered" or -contrast > _LEAST["covered"]:
            return finding(kind="camera_covered", pixel=camera.pixel(np.ones((1, 1))), observed=1.0)
        if fired == "blurred" or -sharpness > _LEAST["blurred"]:
            return finding(kind="camera_blurred", observed=math.exp(sharpness), expected=1.0)
        darkened = measured.darkened.astype(np.float32)
        solid = pictures.spread(darkened, 2, np.add)[0]
        if darkened.mean() > _COVERED_SHARE and solid.max() == 25:
            middle = pictures.spread(solid[None], 2, np.add)[0]
            return finding(kind="camera_covered", pixel=camera.pixel(middle), observed=float(darkened.mean()))
        if fired == "moved" or measured.measures["moved"][0] > 2 * _LEAST["moved"]:
            return finding(kind="camera_moved")
        return finding(kind="sudden_change", pixel=camera.pixel(measured.sudden[0]))


fit, load = per_camera(_fit, _Health)
