"""Camera faults staged in copies of logged frames. Sizes are shares of the picture's width."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from offmap.spaces import Array, Steps
from offmap_models.drills.faults.staging import Fault, Stage, Staged
from offmap_models.scores.cameras import pictures
from offmap_models.scores.features import features, vector_keys

_BLOT_AREA = 0.1
_BLUR, _BUMP, _BALL_RADIUS = 2 / 320, 12 / 320, 18 / 320
_LAG_SECONDS, _SLIDE_SECONDS = 0.5, 1.0


class _Changed(NamedTuple):
    frames: Array
    region: Array | None = None
    """[height, width]: the pixels that changed, if the fault has a place."""


def frozen(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """The picture repeats."""
    return _Changed(frames[np.zeros(len(frames), int)])


def lagging(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """It plays at half speed until it is half a second behind."""
    rows = np.arange(len(frames))
    return _Changed(frames[np.maximum(rows // 2, rows - round(_LAG_SECONDS * rate))])


def covered(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """A soft dark blot hides a tenth of it."""
    radius = math.sqrt(_BLOT_AREA * frames.shape[1] * frames.shape[2] / math.pi)
    distance = _distances(frames, _place(frames, radius, rng))
    opacity = 0.45 * (1 - np.tanh(4 * (distance / radius - 1)))
    return _Changed((frames * (1 - opacity[..., None]).astype(np.float32)).astype(np.uint8), opacity > 0.1)


def blurred(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """A Gaussian blur of 2 pixels in 320."""
    blur = ndimage.gaussian_filter(frames, _BLUR * frames.shape[2], axes=(1, 2), output=np.float32)
    return _Changed(blur.round().astype(np.uint8))


def bumped(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """It shifts by 12 pixels in 320."""
    angle, (height, width) = rng.uniform(0, 2 * math.pi), frames.shape[1:3]
    down, right = (round(_BUMP * width * part) for part in (math.sin(angle), math.cos(angle)))
    rows, columns = (np.arange(height) - down).clip(0, height - 1), (np.arange(width) - right).clip(0, width - 1)
    return _Changed(frames[:, rows][:, :, columns])


def intruder(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """A mottled ball of any colour appears."""
    place = _place(frames, 1.5 * _BALL_RADIUS * frames.shape[2], rng)
    return _with_ball(frames, np.tile(place, (len(frames), 1)), rng)


def sliding(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """The same ball slides in from the nearest edge, for a second."""
    radius, (height, width) = _BALL_RADIUS * frames.shape[2], frames.shape[1:3]
    y, x = end = _place(frames, 1.5 * radius, rng)
    starts = np.array([(-radius, x), (height + radius, x), (y, -radius), (y, width + radius)])
    start = starts[np.abs(starts - end).sum(1).argmin()]
    progress = np.minimum(np.arange(1, len(frames) + 1) / (_SLIDE_SECONDS * rate), 1)
    return _with_ball(frames, start + progress[:, None] * (end - start), rng)


def vanished(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """The object whose colour stands out most is painted over with the background's."""
    background = np.median(frames[0], (0, 1)).astype(np.float32)
    tints = _tints(frames[0]) - _tints(background)
    smoothed = ndimage.uniform_filter(tints, max(frames.shape[2] // 8, 1), mode="constant", axes=(0, 1))
    centre = np.unravel_index(np.linalg.norm(smoothed, axis=2).argmax(), smoothed.shape[:2])
    tint = np.median(tints[_distances(frames, np.array(centre)) <= frames.shape[2] / 32], 0)
    alike = np.array([_tints(frame) @ tint for frame in frames]) > (0.45 * tint + _tints(background)) @ tint
    margin = 2 * round(frames.shape[2] / 80) + 1
    masks = ndimage.maximum_filter(ndimage.minimum_filter(alike, (1, 2, 2)), (1, margin, margin))
    painted = frames.copy()
    painted[masks] = background
    return _Changed(painted, masks.any(0))


def dark(frames: Array, rate: float, rng: np.random.Generator) -> _Changed:
    """The lights go out, and leave a tenth of the brightness and the sensor's noise."""
    return _Changed(frames // 10 + rng.integers(0, 3, frames.shape, np.uint8))


def another_light(frames: Array, rng: np.random.Generator) -> Array:
    """No fault: a whole episode in up to 15% more or less light, and up to 5% warmer or cooler."""
    warmth = rng.uniform(-0.05, 0.05) * np.array([1, 0, -1] if frames.shape[3] == 3 else [0])
    gains = (rng.uniform(0.85, 1.15) * (1 + warmth)).astype(np.float32)
    return np.stack([(frame * gains).round().clip(0, 255).astype(np.uint8) for frame in frames])


_Change = Callable[[Array, float, np.random.Generator], _Changed]
"""Takes the frames from the onset on, [rows, height, width, channels], and the steps a second."""
_SKIPPED: dict[str | None, set[_Change]] = {
    "depth": {blurred, dark},
    "features": {covered, blurred, bumped, intruder, vanished, sliding, dark},
}


def _while_moving(change: _Change, stage: Stage, steps: Steps, rng: np.random.Generator) -> Staged | None:
    """Strikes one image key, at a moment when more moves than in most of the episode."""
    keys = stage.spaces.observations
    names = [name for name, key in keys.items() if key.kind == "image" and change not in _SKIPPED.get(key.content, ())]
    if not names or len(steps) < 6:
        return None
    name, window = names[rng.integers(len(names))], stage.window(steps)
    frames, onsets = steps["observation"][name], np.arange(window, len(steps) - window + 1)
    if len(stage.features):
        places = (features(steps, vector_keys(stage.spaces)) / (stage.spreads + 1e-12))[:, stage.features]
    else:
        places = frames[:, ::4, ::4].reshape(len(frames), -1).astype(np.float32)
    travel = np.abs(places[onsets + window // 4] - places[onsets - 1]).sum(1) if window > 1 else np.ones(len(onsets))
    onset = int(rng.choice(onsets[travel >= np.median(travel)]))
    changed, faulty = change(frames[onset : onset + window], stage.rate, rng), steps[onset : onset + window].copy()
    if all(map(np.array_equal, changed.frames, faulty["observation"][name])):
        return None
    faulty["observation"][name] = changed.frames
    return Staged(onset, faulty, name, region=changed.region)


FAULTS: dict[str, Fault] = {
    f"camera_{change.__name__}": partial(_while_moving, change)
    for change in (frozen, lagging, covered, blurred, bumped, intruder, vanished, sliding, dark)
}


def _tints(pixels: Array) -> Array:
    """Colours without their brightness, unless that is all they have."""
    grey = pictures.grey(pixels)[..., None]
    return np.asarray(grey if pixels.shape[-1] == 1 else (pixels - grey) / (grey + 40))


def _place(frames: Array, margin: float, rng: np.random.Generator) -> Array:
    sides = np.array(frames.shape[1:3])
    margins = np.minimum(margin, sides / 2)
    return np.asarray(rng.uniform(margins, sides - margins))


def _distances(frames: Array, place: Array) -> Array:
    rows, columns = np.ogrid[: frames.shape[1], : frames.shape[2]]
    return np.asarray(np.hypot(rows - place[0], columns - place[1]))


def _with_ball(frames: Array, places: Array, rng: np.random.Generator) -> _Changed:
    radius = _BALL_RADIUS * frames.shape[2]
    side = 2 * math.ceil(radius) + 1
    mottle = ndimage.gaussian_filter(rng.normal(size=(side, side, 1)), (radius / 12, radius / 12, 0))
    ball = (rng.uniform(0, 255, frames.shape[3]) + 20 * mottle / mottle.std()).clip(0, 255).astype(np.uint8)
    staged, region = frames.copy(), np.zeros(frames.shape[1:3], bool)
    disc = np.argwhere(_distances(ball[None], np.full(2, side // 2)) <= radius)
    for frame, place in zip(staged, places.round().astype(int) - side // 2, strict=True):
        seen = disc[((disc + place >= 0) & (disc + place < region.shape)).all(1)]
        pixels = tuple((seen + place).T)
        frame[pixels], region[pixels] = ball[tuple(seen.T)], True
    return _Changed(staged, region)
