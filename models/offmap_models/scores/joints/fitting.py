"""Fitting each feature's regressions: its move, and the size of that prediction's error, at four horizons."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.common.regression import ridge
from offmap_models.scores.dynamics.source import has_fault_tests
from offmap_models.scores.features import feature_keys, feature_periods
from offmap_models.scores.joints import history
from offmap_models.scores.joints.commands import Drivers, commands_of, find_drivers, in_feature_units
from offmap_models.scores.joints.errors import STATISTICS
from offmap_models.scores.joints.history import History, Inputs
from offmap_models.scores.joints.readings import SLOW, coarse, resting, spread_within, usual_spreads
from offmap_models.scores.joints.servo import DIRECT, Servos
from offmap_models.scores.joints.servo_fitting import fit_servos, servo_gains
from offmap_models.scores.source import Fit, Run

SETTLING_ROWS = 10
"""The averages need this long to forget that the robot was taken to be at rest."""
MOST_FEATURES = 512
_FEWEST_ROWS = 500
_PIECE_ROWS, _MOST_STEPPED_ROWS = 500, 60_000
_MOST_ROWS, _MOST_VALUES = 12_000, 30_000_000
_SHARED_KEPT = 16
_OWN_RIDGE, _SHARED_RIDGE, _IDLE_RIDGE = 1e-6, 1e-3, 0.1
_ROBUST_BEYOND = 3
# Some joints rest so still that a touch would be hundreds of their errors. As shares of a feature's spread.
LEAST_ERRORS = (0.004, 0.03, 0.03, 0.03)

# A servo is kept if it leaves at most this share of the held-out error.
_HELPS = 0.9
# What one step at 30 Hz can add to `stuck` and `unanswered`.
_MOST_TRAVEL = 0.5
# An error of this share of its size is usual, however well the logs were predicted.
_USUAL_ERROR = 0.25


class Horizon(NamedTuple):
    """The own input that the move is counted from, the others that may be used, and whether other readings may be."""

    base: int | None
    own: Array
    of_readings: bool


_COMMANDED = np.r_[history.COMMAND, history.PLAY, history.BRIEF_PLAY]
# Over a long horizon, other readings would explain away a fault of the whole robot, since they show it too.
# The horizons are: one step ahead; from the reading's short average; from its long one; and from commands alone.
HORIZONS = (
    Horizon(None, np.r_[_COMMANDED, history.READINGS], True),
    Horizon(history.SHORT_AVERAGE, np.r_[_COMMANDED, history.SHORT_PLAY], True),
    Horizon(history.LONG_AVERAGE, np.r_[_COMMANDED, history.LONG_PLAY], False),
    Horizon(history.SMOOTH_COMMAND, np.delete(_COMMANDED, history.SMOOTH_COMMAND), False),
)


def applies(spaces: Spaces, nominal: Sequence[Run]) -> bool:
    return suits(spaces, np.array([len(run.steps) for run in nominal]))


def suits(spaces: Spaces, lengths: Array) -> bool:
    """Whether runs of these lengths are enough, in each fold too. Most rows must be in runs that are long enough."""
    usable = lengths[lengths >= _shortest_run(spaces.rate)]
    enough = usable.sum() >= max(_FEWEST_ROWS, lengths.sum() / 2)
    return bool(enough and 0 < len(feature_periods(spaces)) <= MOST_FEATURES)


def _shortest_run(rate: float | None) -> int:
    return int(2 * SETTLING_ROWS * history.stretch(rate)) + 17


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit | None:
    (pieces, firsts), periods = _pieces(spaces, nominal), feature_periods(spaces)
    if not pieces:
        return None
    drivers = find_drivers(spaces, pieces)
    readings, commands = (np.concatenate(part) for part in zip(*pieces, strict=True))
    spread = np.where(periods > 0, np.minimum(readings.std(0), periods / 8), readings.std(0))
    spread = np.maximum(spread, 1e-4 * np.abs(readings).max(0) + 1e-6)
    tracking = in_feature_units(drivers, commands, readings, periods)
    backlash = np.maximum(1.48 * np.median(np.abs(tracking - np.median(tracking, axis=0)), axis=0), 1e-3 * spread)
    signals, follows, keys = np.c_[commands, readings], drivers.command >= 0, feature_keys(spaces)
    travel = spread_within([drivers.goals(own) for _, own in pieces])
    idle = follows & (travel <= np.maximum(SLOW * spread, tracking.std(0)))
    spread = np.maximum(spread, idle * usual_spreads(spread, keys, follows & ~idle))
    fitted = drivers._asdict() | {"backlash": backlash, "low": signals.min(0), "high": signals.max(0), "spread": spread}
    fitted["most_travel"] = np.array(_MOST_TRAVEL / history.stretch(spaces.rate))
    fitted["has_level"] = follows | ((periods == 0) & ~resting([own for own, _ in pieces], keys))
    # Coarse readings are set apart only to keep them from setting the limits of joints that move smoothly.
    jerky = coarse([own for own, _ in pieces])
    fitted |= {"idle": idle, "coarse": jerky & (len(set(jerky[follows & ~idle])) == 2)}
    fitted["statistics"] = np.array(STATISTICS)
    # A dynamics model sees lasting errors better than these regressions do, and each statistic costs budget.
    fitted["beside_dynamics"] = np.array(has_fault_tests(nominal[0].prediction))
    if follows.any():
        fitted |= fit_servos([(x, drivers.as_sent(u)) for x, u in pieces], follows, periods, spread, spaces.rate)
        # What a gripper holds is no offset.
        fitted["offset"] = np.where((fitted["grips"][0] != 0) & (drivers.gain == 1), 0, drivers.offset)
    fitted = _single(fitted)
    inputs, numbers = _sample(load_history(spaces, fitted), pieces, firsts, spaces.rate)
    if follows.any():
        direct = np.tile(DIRECT[:, None], len(periods))
        plain, _ = _sample(load_history(spaces, fitted | {"servo": direct}), pieces, firsts, spaces.rate)
        helps = _held_out_errors(inputs, numbers % 2 == 1) < _HELPS * _held_out_errors(plain, numbers % 2 == 1)
        fitted["servo"] = np.where(helps, fitted["servo"], direct)
        of_servos = ("own", "speeds", "strain", "doubt")
        inputs = inputs._replace(**{n: np.where(helps, getattr(inputs, n), getattr(plain, n)) for n in of_servos})
    regressions = _Regressions(inputs, fitted, load_history(spaces, fitted).signal_periods)
    fits = [[regressions.fit(horizon, feature) for feature in range(len(periods))] for horizon in HORIZONS]
    fitted |= {name: np.array([[each[name] for each in row] for row in fits]) for name in fits[0][0]}
    fitted["scale"][..., 0] += np.outer(LEAST_ERRORS, spread)
    # Nothing shows how an idle joint follows, so its errors may be as large as its command's moves.
    fitted["scale"][:, idle, 1 : 1 + history.RECENT_SPEED] += 0.5
    usual = fitted.pop("error")[-1] / (fitted.pop("size")[-1] + LEAST_ERRORS[-1] * spread)
    fitted["usual_error"] = np.array(max(_USUAL_ERROR, usual @ follows / max(follows.sum(), 1)))
    return _single(fitted)


def _single(fitted: Fit) -> Fit:
    return {name: value.astype(np.float32) if value.dtype == float else value for name, value in fitted.items()}


def drivers_of(fitted: Fit) -> Drivers:
    return Drivers(*(fitted[name] for name in Drivers._fields))


def load_history(spaces: Spaces, fitted: Fit) -> History:
    servos = Servos(fitted, feature_periods(spaces), servo_gains(spaces.rate)) if "servo" in fitted else None
    return History(spaces, drivers_of(fitted), fitted["backlash"], fitted["low"], fitted["high"], servos)


def _pieces(spaces: Spaces, nominal: Sequence[Run]) -> tuple[list[tuple[Array, Array]], Array]:
    """The readings and commands of an even sample of stretches, longest first, and the row that each begins at.

    They are short enough to be stepped side by side.
    """
    stretch = history.stretch(spaces.rate)
    length, shortest = int(_PIECE_ROWS * stretch), _shortest_run(spaces.rate) - 2
    places = [(run, start) for run in nominal for start in range(1, len(run.steps) - shortest, length)]
    places = places[:: -(-sum(len(run.steps) for run in nominal) // int(_MOST_STEPPED_ROWS * stretch))]
    places.sort(key=lambda place: -min(length, len(place[0].steps) - place[1]))
    pieces = []
    for run, start in places:
        both = run.prediction["observed"], commands_of(spaces, run.steps, run.prediction)
        readings, commands = (np.array(part[start : start + length], float) for part in both)
        pieces.append((readings, commands))
    return pieces, np.array([start for _, start in places])


def _sample(
    past: History, pieces: Sequence[tuple[Array, Array]], firsts: Array, rate: float | None
) -> tuple[Inputs, Array]:
    """Also the number of each row's piece."""
    lengths = np.array([len(readings) for readings, _ in pieces])
    starts = np.cumsum(lengths) - lengths
    readings, commands = (np.concatenate(part, dtype=np.float32) for part in zip(*pieces, strict=True))
    share = min(_MOST_ROWS, max(_MOST_VALUES // past.state_size, 2000)) / lengths.sum()
    state, rng, kept = (
        np.zeros((len(pieces), past.state_size + past.servo_state_size), np.float32),
        np.random.default_rng(0),
        [],
    )
    for offset in range(1, lengths[0]):
        now = starts[lengths > offset] + offset
        rows = np.ones(len(now), int) if offset == 1 else firsts[: len(now)] + offset
        inputs = past.step(state[: len(now)], commands[now], readings[now], readings[now - 1], rows)
        # A stretch from the middle of an episode has forgotten its made-up start only much later.
        settled = offset >= history.stretch(rate) * np.where(firsts[: len(now)] == 1, SETTLING_ROWS, 2 * history.LONG)
        chosen = settled & (rng.random(len(now)) < share)
        kept.append([np.flatnonzero(chosen), *(part[chosen] for part in inputs)])
    numbers, *parts = map(np.concatenate, zip(*kept, strict=True))
    return Inputs(*parts), numbers


def _held_out_errors(inputs: Inputs, held: Array) -> Array:
    """Of each feature's prediction from its long average and its own command."""
    horizon, errors = HORIZONS[2], []
    for own, move in zip(inputs.own.transpose(2, 0, 1), inputs.move.T, strict=True):
        design, target = (own[:, horizon.own] - own[:, [horizon.base]]).astype(float), move - own[:, horizon.base]
        design = np.c_[design / (design.std(0) + 1e-12), np.ones(len(move))]
        errors.append(np.abs(target - design @ ridge(design, target, _OWN_RIDGE, 1.0 * ~held))[held].sum())
    return np.array(errors)


class _Regressions:
    def __init__(self, inputs: Inputs, fitted: Fit, signal_periods: Array) -> None:
        self._inputs, self._drivers, self._has_level = inputs, (drivers := drivers_of(fitted)), fitted["has_level"]
        # What is fitted to an idle joint's noise would go far wrong once it moves.
        self._ridges = np.where(fitted["idle"], _IDLE_RIDGE, _OWN_RIDGE)
        self._own = np.ascontiguousarray(inputs.own.T)
        self._mean, self._deviation = inputs.shared.mean(0, dtype=float), inputs.shared.std(0, dtype=float)
        varies = self._deviation > 1e-6 * np.abs(self._mean)
        self._deviation[~varies] = np.inf
        self._shared = np.ascontiguousarray(((inputs.shared - self._mean) / self._deviation).T)
        self._gram = self._shared @ self._shared.T / len(inputs.move)
        self._usable = varies.reshape(history.SHARED_INPUTS, -1)
        self._usable[:2] &= (signal_periods == 0) & np.r_[~drivers.copied, self._has_level]
        self._usable[:, np.r_[np.flatnonzero(drivers.copied), drivers.command[fitted["idle"]]]] = False

    def fit(self, horizon: Horizon, feature: int) -> Fit:
        follows, own = self._drivers.command[feature] >= 0, self._own[feature].astype(float)
        base = 0 if horizon.base is None else own[horizon.base]
        used = horizon.own
        if not follows:
            # Its "command" is then its mean, which means nothing for an angle, or for a reading at rest.
            level = [0] if horizon.base != history.SMOOTH_COMMAND and self._has_level[feature] else []
            used = np.array([*level, *used[used >= history.READINGS.start]], int)
        target, inputs = self._inputs.move[:, feature] - base, own[used] - base
        mean, deviation = inputs.mean(1), inputs.std(1) + 1e-12
        inputs = (inputs - mean[:, None]) / deviation[:, None]
        ones = np.ones((1, len(target)))
        weights, alone = np.ones(len(target)), np.r_[inputs, ones]
        left = target - ridge(alone.T, target, np.r_[np.full(len(used), self._ridges[feature]), 0]) @ alone
        chosen = self._choose(left, self._allowed(horizon, feature))
        design = np.r_[inputs, self._shared[chosen], ones]
        penalty = np.r_[np.full(len(used), self._ridges[feature]), np.full(len(chosen), _SHARED_RIDGE), 0]
        for _ in range(2):
            slopes = ridge(design.T, target, penalty, weights)
            errors = np.abs(target - (predicted := slopes @ design))
            scale, sizes = self._fit_scale(feature, errors, predicted * (horizon.base != history.SMOOTH_COMMAND))
            # Rare contacts and glitches must not bend the fit.
            weights = 1 / (sizes * np.maximum(sizes, errors / _ROBUST_BEYOND))
        of_own, of_shared, picks = (
            np.zeros(history.OWN_INPUTS),
            np.zeros(_SHARED_KEPT),
            np.zeros(_SHARED_KEPT, np.int32),
        )
        of_own[used], picks[: len(chosen)] = slopes[: len(used)] / deviation, chosen
        of_shared[: len(chosen)] = slopes[len(used) : -1] / self._deviation[chosen]
        intercept = slopes[-1] - of_own[used] @ mean - of_shared @ self._mean[picks]
        if horizon.base is not None:
            of_own[horizon.base] = 1 - of_own.sum()
        return {
            "own": of_own,
            "shared": of_shared,
            "picks": picks,
            "intercept": intercept,
            "scale": scale[:-1],
            "of_strain": scale[-1],
            "error": errors.mean(),
            "size": sizes.mean(),
        }

    def _allowed(self, horizon: Horizon, feature: int) -> Array:
        """A joint that follows a command is predicted from commands alone, so that another's fault is not put on it."""
        allowed, commands = self._usable.copy(), len(self._drivers.copied)
        allowed[:, commands:] &= horizon.of_readings and self._drivers.command[feature] < 0
        allowed[:, commands + feature] &= horizon.base is None
        return np.ravel(allowed)

    def _choose(self, target: Array, allowed: Array) -> list[int]:
        """Forward selection: each time, the shared input that explains most of what is left."""
        covariance, variance = self._shared @ target / len(target), np.diag(self._gram).copy()
        chosen: list[int] = []
        basis = np.zeros((0, len(variance)))
        for _ in range(_SHARED_KEPT):
            gain = allowed * (variance > 1e-4) * covariance**2 / (variance + _SHARED_RIDGE)
            if gain[best := int(gain.argmax())] <= 1e-3 * target.var():
                break
            direction = (self._gram[best] - basis[:, best] @ basis) / np.sqrt(variance[best])
            covariance -= direction * covariance[best] / np.sqrt(variance[best])
            variance -= direction**2
            basis = np.r_[basis, direction[None]]
            chosen.append(best)
        return chosen

    def _fit_scale(self, feature: int, errors: Array, predicted: Array) -> tuple[Array, Array]:
        """The size of an error grows with the speeds, the unrest, the predicted move and the servo's strain."""
        from scipy.optimize import nnls

        growing = [
            *self._inputs.speeds[..., feature].T,
            *self._inputs.unrest.T,
            np.abs(predicted),
            self._inputs.strain[:, feature],
        ]
        inputs = np.array([np.ones(len(errors)), *growing])
        # A reading's own recent speed would excuse a fault. Its slow speed is used only where no command tells more.
        inputs[1 + history.RECENT_SPEED] = 0
        inputs[2 + history.RECENT_SPEED] *= self._drivers.command[feature] < 0
        units, usual = inputs.mean(1) + 1e-30, errors.mean() + 1e-12
        inputs, sizes = inputs / units[:, None], np.ones(len(errors))
        for _ in range(2):
            weighted = inputs / sizes
            root = np.linalg.cholesky(weighted @ weighted.T + 1e-6 * np.eye(len(inputs)))
            scale = nnls(root.T, np.linalg.solve(root, weighted @ (errors / usual / sizes)))[0]
            scale[0] += 0.2
            sizes = scale @ inputs
        return np.where(units > 1e-29, scale * usual / units, 0), sizes * usual
