"""Finding each joint's servo, what the logs have asked of it, and whether it grips."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array
from offmap_models.common.compiled import floats
from offmap_models.detection.accumulators import average_path
from offmap_models.scores.joints.history import LONG, SHORT, gains, stretch
from offmap_models.scores.joints.servo import ACCELERATION, BRAKING, DELAY, DIRECT, PARAMETERS, SPEED, misfits
from offmap_models.scores.source import Fit

Runs = Sequence[tuple[Array, Array]]
"""Each run's readings, and its commands in the readings' units."""

_LONGEST_DELAY = 20
_SEEN_SHARE = 0.99
_TRIED, _KEPT, _ROUNDS, _MOST_ROWS = 32, 6, 40, 8000
_AFRESH = 0.1
# A gripper is held short of its command by this share of its spread, in this share of the runs.
_GRIP_DEPTH, _GRIP_RUNS = 0.5, 0.2


def fit_servos(runs: Runs, follows: Array, periods: Array, spreads: Array, rate: float | None) -> Fit:
    """The servos are fitted on the even runs, so that the odd ones can show whether they help."""
    servos, grips = np.tile(DIRECT[:, None], len(follows)), np.zeros((2, len(follows)))
    seen = np.tile([[np.inf], [np.inf], [-np.inf], [np.inf]], len(follows))
    for f in np.flatnonzero(follows):
        own = [_unwrapped(readings[:, f], goals[:, f], periods[f]) for readings, goals in runs]
        speeds = [average_path(np.diff(goals), gains(rate, 2)[0]) for _, goals in own]
        for order in (0, 1):
            seen[order, f] = np.quantile(np.abs(np.concatenate([np.diff(each, order) for each in speeds])), _SEEN_SHARE)
        if not periods[f]:
            seen[2:, f] = min(readings.min() for readings, _ in own), max(readings.max() for readings, _ in own)
            grips[:, f] = _grip(own, spreads[f], rate)
        servos[:, f] = _search(own[::2], max(seen[0, f], 1e-3 * spreads[f]), rate)
    return {"servo": servos, "seen": seen, "grips": grips}


def servo_gains(rate: float | None) -> Array:
    return gains(rate, 2, SHORT, LONG)


def _unwrapped(readings: Array, goals: Array, period: float) -> tuple[Array, Array]:
    if not period:
        return readings, goals
    goals = goals - period * np.rint((goals[0] - readings[0]) / period)
    return np.unwrap(readings, period=period), np.unwrap(goals, period=period)


def _search(runs: Runs, speed: float, rate: float | None) -> Array:
    """By differential evolution (Storn and Price 1997) over the parameters' logarithms, the best as parents."""
    slower = stretch(rate)
    runs = runs[:: -(-sum(len(readings) for readings, _ in runs) // int(_MOST_ROWS * max(slower, 1)))]
    readings, goals = (floats(np.concatenate(part)) for part in zip(*runs, strict=True))
    firsts = floats(np.concatenate([np.arange(len(each)) == 0 for each, _ in runs]))
    gentlest, most = 0.005 * speed / slower, 5 * speed
    # A limit of speed is either near the top speed that the joint showed, or was never reached.
    top = max(
        np.quantile(np.abs(np.concatenate([each[4:] - each[:-4] for each, _ in runs])) / 4, _SEEN_SHARE), speed / 10
    )
    lowest = np.log([1, 0.03 / slower, 0.05 / slower, 0.8 * top, gentlest, gentlest])
    highest, rng = np.log([_LONGEST_DELAY * slower + 1, 1, 1, 2 * top, most, most]), np.random.default_rng(0)
    tried = rng.uniform(lowest, highest, (2 * _TRIED, PARAMETERS))
    for _ in range(_ROUNDS):
        totals, servos = np.zeros(len(tried), np.float32), np.exp(tried) - np.eye(PARAMETERS)[DELAY]
        # A servo that counts on harder braking than it has would overshoot in any faster task.
        servos[:, BRAKING] = np.minimum(servos[:, BRAKING], servos[:, ACCELERATION])
        misfits(goals, readings, firsts, floats(servos.T), float(servo_gains(rate)[2]), totals)
        best = tried[np.argsort(totals)[:_KEPT]]
        base, towards, away = best[rng.integers(_KEPT, size=(3, _TRIED - _KEPT))]
        children = base + 0.7 * (towards - away) + 0.02 * (highest - lowest) * rng.normal(size=base.shape)
        # A limit that is never reached changes nothing, so small steps cannot find it.
        children = np.where(rng.random(base.shape) < _AFRESH, rng.uniform(lowest, highest, base.shape), children)
        tried = np.r_[best, children.clip(lowest, highest)]
    servo = servos[totals.argmin()].clip(0)
    servo[SPEED] = servo[SPEED] if servo[SPEED] < 1.5 * top else np.inf
    return np.asarray(servo)


def _grip(runs: Runs, spread: float, rate: float | None) -> tuple[float, float]:
    """The direction in which the joint is often held short of its command, and the reading from which on it may be.

    Another object may be wider than those in the logs, so that begins as far before them as the command goes beyond.
    """
    from scipy.ndimage import maximum_filter1d, minimum_filter1d

    rows, least = int(_LONGEST_DELAY * stretch(rate)) + 1, _GRIP_DEPTH * spread
    held: dict[int, list[tuple[float, float]]] = {1: [], -1: []}
    # Friction also holds a joint short of its command, but then it hardly moves at all.
    for readings, goals in (run for run in runs if np.ptp(run[0]) > spread):
        still = maximum_filter1d(readings, rows) - minimum_filter1d(readings, rows) < least / 4
        for side, found in held.items():
            depths = minimum_filter1d(side * (goals - readings), rows) * still
            if depths.max() > least:
                found.append((side * readings[depths.argmax()], depths.max()))
    side = max(held, key=lambda side: len(held[side]))
    # A joint that sags never rests at its command, and a gripper does when it is open.
    resting = np.concatenate(
        [(goals - readings)[1:][np.abs(np.diff(goals)) < least / rows] for readings, goals in runs]
    )
    often = len(held[side]) >= max(2, _GRIP_RUNS * len(runs), 3 * len(held[-side]))
    if not often or np.sum(np.abs(resting) < least / 4) <= _GRIP_RUNS * len(resting):
        return 0, 0
    levels, depths = np.array(held[side]).T
    return side, side * (np.quantile(levels, 0.1) - np.median(depths))
