"""What one step says about each fault. `worlds.dynamics.Dynamics` describes the arrays that this starts from."""

from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.scores.source import Outputs

# Of the Student's t that all of a step's errors share. A contact that the model missed makes them all large at once.
_DEGREES_OF_FREEDOM = 4.0


class Test(NamedTuple):
    """For each fault of one kind: how far a fault of size 1 would move the errors, and how far they moved that way."""

    signal: Array
    match: Array


class Evidence(NamedTuple):
    """Each array is [rows, regimes, faults]. A `push` adds one unit to a feature's change."""

    motor: Test
    delay: Test
    bias: Test
    push: Test
    energy: Array
    """The sum of the squared errors."""
    repeats: Array
    """Whether each reading is exactly the last one."""
    activity: Array

    @classmethod
    def of(cls, prediction: Outputs) -> "Evidence":
        errors = prediction["errors"]
        none = errors[..., :0]
        motor, delay, bias = (
            Test(prediction.get(f"{fault}_signal", none), prediction.get(f"{fault}_match", none))
            for fault in ("motor", "delay", "bias")
        )
        energy = np.square(errors, dtype=float).sum(-1, keepdims=True)
        push, repeats = Test(1 / prediction["error_scales"], errors), prediction["observed"] == prediction["previous"]
        return cls(motor, delay, bias, push, energy, repeats[:, None], prediction["activity"][:, None])

    @property
    def features(self) -> int:
        return int(self.push.match.shape[-1])

    def misfit(self) -> Array:
        """The negative log-likelihood, less a constant: [rows, regimes]."""
        return np.asarray(-self._log_likelihood(self.energy[..., 0]) - np.log(self.push.signal).sum(-1))

    def joined(self) -> Test:
        """The motors, delays, biases and pushes, side by side."""
        return Test(*(np.concatenate(parts, -1) for parts in zip(*self[:4], strict=True)))

    def unexplained(self, match: Array) -> Array:
        """The size of the errors across each match, as a multiple of their nominal size, and at least 1."""
        across = _DEGREES_OF_FREEDOM + np.maximum(self.energy - match**2, 0)
        return np.asarray(np.sqrt(np.maximum(across / (_DEGREES_OF_FREEDOM + self.features - 1), 1)))

    def gain(self, shift: Array, match: Array) -> Array:
        """The log-likelihood ratio for a fault that moves the errors by `shift`, along a direction with this match."""
        left = np.maximum(self.energy + shift * (shift - 2 * match), 0)
        return self._log_likelihood(left) - self._log_likelihood(self.energy)

    def gain_of_scale(self, factors: Array) -> Array:
        """The log-likelihood ratio for errors that are all larger by each of the factors."""
        scaled = self._log_likelihood(self.energy / factors**2) - self.features * np.log(factors)
        return np.asarray(scaled - self._log_likelihood(self.energy))

    def _log_likelihood(self, energy: Array) -> Array:
        return np.asarray(-(_DEGREES_OF_FREEDOM + self.features) / 2 * np.log(_DEGREES_OF_FREEDOM + energy))
