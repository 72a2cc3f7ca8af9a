"""Each feature's regressions: its move, and the size of that prediction's error, at four horizons."""

from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.common.regression import ridge
from offmap_models.scores.joints import history
from offmap_models.scores.joints.commands import Drivers
from offmap_models.scores.joints.history import Inputs
from offmap_models.scores.source import Fit

_SHARED_KEPT = 16
_OWN_RIDGE, _SHARED_RIDGE, _IDLE_RIDGE = 1e-6, 1e-3, 0.1
_ROBUST_BEYOND = 3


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


def held_out_errors(inputs: Inputs, held: Array) -> Array:
    """Of each feature's prediction from its long average and its own command."""
    horizon, errors = HORIZONS[2], []
    for own, move in zip(inputs.own.transpose(2, 0, 1), inputs.move.T, strict=True):
        design, target = (own[:, horizon.own] - own[:, [horizon.base]]).astype(float), move - own[:, horizon.base]
        design = np.c_[design / (design.std(0) + 1e-12), np.ones(len(move))]
        errors.append(np.abs(target - design @ ridge(design, target, _OWN_RIDGE, 1.0 * ~held))[held].sum())
    return np.array(errors)


class Regressions:
    def __init__(self, inputs: Inputs, drivers: Drivers, fitted: Fit, signal_periods: Array) -> None:
        self._inputs, self._drivers, self._has_level = inputs, drivers, fitted["has_level"]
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
