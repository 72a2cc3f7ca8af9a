"""Faults in one joint's reading. The commands stay as logged, and the onset is a moment when the joint moves."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.drills.faults.staging import Fault, Stage, Staged
from offmap_models.scores.features import feature_keys, feature_names, feature_periods, features, vector_keys, wrapped

# The joint must travel this share of its spread within a second of the onset.
_TRAVEL = 0.5
_LATE_SECONDS, _SHAKE_HZ = 0.15, 5


class _Reading(NamedTuple):
    """The `true` values in the window, the `last` before it, and those `_LATE_SECONDS` earlier.

    `size` is the spread with a random sign, and `noise` is like the encoder's at rest.
    """

    true: Array
    last: float
    earlier: Array
    seconds: Array
    size: float
    noise: Array


Change = Callable[[_Reading], Array]
_CHANGES: dict[str, Change] = {
    "frozen": lambda x: np.full_like(x.true, x.last),
    "jammed": lambda x: x.last + x.noise,
    "weak": lambda x: x.last + 0.7 * (x.true - x.last),
    "slip": lambda x: x.true + x.size / 4,
    "drift": lambda x: x.true + x.size / 4 * x.seconds,
    # A loop too slow to see 5 Hz is shaken at a third of its own rate.
    "shake": lambda x: x.true + x.size / 10 * np.sin(2 * np.pi * min(_SHAKE_HZ, 1 / (3 * x.seconds[0])) * x.seconds),
    "late": lambda x: x.earlier,
}


def offset(stage: Stage, steps: Steps, rng: np.random.Generator, feature: int, share: float) -> Staged:
    """One feature reads too high or too low by a share of its spread, from any moment."""
    window = stage.window(steps)
    onset = int(rng.integers(window, len(steps) - window + 1))
    return _changed(stage, steps, rng, feature, onset, lambda x: x.true + share * x.size)


def _while_moving(change: Change, stage: Stage, steps: Steps, rng: np.random.Generator) -> Staged | None:
    if not len(stage.features) or len(steps) < 6:
        return None
    window, readings = stage.window(steps), features(steps, vector_keys(stage.spaces))
    second = min(window, round(stage.rate)) or 1
    onsets = np.arange(window, len(steps) - window + 1)
    travel = wrapped(readings[onsets + second - 1] - readings[onsets - 1], feature_periods(stage.spaces))
    moving = (np.abs(travel) >= _TRAVEL * stage.spreads)[:, stage.features]
    if not moving.any():
        return None
    chosen = rng.choice(np.flatnonzero(moving.any(0)))
    return _changed(stage, steps, rng, int(stage.features[chosen]), int(rng.choice(onsets[moving[:, chosen]])), change)


def _changed(stage: Stage, steps: Steps, rng: np.random.Generator, feature: int, onset: int, change: Change) -> Staged:
    keys, period = feature_keys(stage.spaces), feature_periods(stage.spaces)[feature]
    key, column = keys[feature], feature - keys.index(keys[feature])
    logged = steps["observation"][key][:, column].astype(float)
    true, rows = np.unwrap(logged, period=period) if period else logged, np.arange(onset, onset + stage.window(steps))
    # The smallest usual wobble is the encoder's own, unless the reading is exact at rest.
    wobble = np.abs(np.diff(true, 2))
    noise = min(np.quantile(wobble[wobble > 0], 0.1), 0.01 * stage.spreads[feature]) if wobble.any() else 0
    reading = _Reading(
        true=true[rows],
        last=true[onset - 1],
        earlier=true[np.maximum(rows - max(1, round(_LATE_SECONDS * stage.rate)), 0)],
        seconds=(rows - onset + 1) / stage.rate,
        size=stage.spreads[feature] * rng.choice([-1, 1]),
        noise=noise * rng.standard_normal(len(rows)),
    )
    faulty = steps[rows]
    faulty["observation"][key][:, column] = change(reading) + (logged - true)[rows]
    return Staged(onset, faulty, key, feature_names(stage.spaces)[feature])


FAULTS: dict[str, Fault] = {name: partial(_while_moving, change) for name, change in _CHANGES.items()}
