"""The inputs of each feature's regressions: running averages of the commands and readings so far.

All are kept relative to the latest reading, so angles may wrap and large values lose no digits.
Spans are in steps at 30 Hz, and are stretched for other rates.
"""

from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.scores.features import feature_periods, wrapped
from offmap_models.scores.joints.commands import Drivers, in_feature_units

SHORT, LONG = 6, 36
BACKLASHES = (0.25, 0.5, 1.0, 2.0)
"""Friction holds a joint until its command is some way off. These are the widths tried, in usual tracking errors."""

# A feature's own inputs: its command, delayed and smoothed; that command through each backlash; the same, smoothed
# over 2, SHORT and LONG steps; its last readings but one; and their averages over SHORT and LONG steps.
COMMAND, PLAY, SMOOTH_PLAY, READINGS = slice(0, 7), slice(7, 11), slice(11, 23), slice(23, 27)
SMOOTH_COMMAND, SHORT_AVERAGE, LONG_AVERAGE, OWN_INPUTS = 4, 27, 28, 29
# The shared inputs of each command and reading: its value, its LONG average, and its lead over three averages.
SHARED_INPUTS = 5
# The command's speed over 2, 8 and 30 steps, then the reading's over 4 and 30.
SPEEDS, RECENT_SPEED = 5, 3


def stretch(rate: float | None) -> float:
    return float(np.clip((rate or 30) / 30, 0.5, 16))


def gains(rate: float | None, *spans: float) -> Array:
    """Of moving averages with these spans."""
    return np.array([1 / (1 + stretch(rate) * span) for span in spans], np.float32)


class Inputs(NamedTuple):
    """`own` is [batch, inputs, features], and `move` is what has to be predicted from it.

    `unrest` is how much all commands move, and two measures of how recently the episode began.
    """

    own: Array
    shared: Array
    speeds: Array
    unrest: Array
    move: Array


class History:
    def __init__(self, spaces: Spaces, drivers: Drivers, backlash: Array, low: Array, high: Array) -> None:
        """`low` and `high` bound the nominal commands and readings. Beyond them a level is not extrapolated."""
        self._drivers, self._periods = drivers, feature_periods(spaces).astype(np.float32)
        self._features, self._commands = len(self._periods), len(drivers.copied)
        self._backlash = np.outer(BACKLASHES, backlash).astype(np.float32)
        self._low, self._high = low.astype(np.float32), high.astype(np.float32)
        command_periods = np.zeros(self._commands, np.float32)
        np.maximum.at(command_periods, drivers.command, self._periods * (drivers.command >= 0))
        self.signal_periods = np.r_[command_periods, self._periods]
        ranges = (self._high - self._low)[: self._commands]
        self._activity = (~drivers.copied / np.where(ranges > 0, ranges, np.inf)).astype(np.float32)
        one, *slower = gains(spaces.rate, 1, SHORT, 12, LONG)
        self._keep = np.diag([0, 0, 1 - one, 1 - one, *(1 - gain for gain in slower)]).astype(np.float32)
        self._keep[1, 0], self._keep[3, 2] = 1, one * (1 - one)
        self._take = np.array([1, 0, one, one * one, *slower], np.float32)[:, None]
        self._smoothing = gains(spaces.rate, 2, SHORT, LONG)[:, None]
        self._speed_gains = gains(spaces.rate, 2, 8, 30, 4, 30)[:, None]
        self._start_gains = gains(spaces.rate, 30, 150)
        self._split = (OWN_INPUTS + SPEEDS) * self._features
        self.state_size = self._split + 4 * len(self.signal_periods)

    def step(
        self, state: Array, commands: Array, observed: Array, previous: Array, rows: Array
    ) -> tuple[Array, Inputs]:
        """The next state, and the inputs for this step. They depend on `observed` only through `move`."""
        batch, fresh = len(state), rows <= 1
        kept = state[:, : self._split].reshape(batch, -1, self._features)
        signals = state[:, self._split :].reshape(batch, 4, -1)
        asked = in_feature_units(self._drivers, commands, previous, self._periods).astype(np.float32)[:, None]
        now = np.concatenate([commands, previous], 1, dtype=np.float32)
        if fresh.any():
            # Row 1 has the first command. The robot is taken to have rested until then.
            kept, signals = kept * ~fresh[:, None, None], signals * ~fresh[:, None, None]
            kept[fresh, : READINGS.start], signals[fresh, 0] = asked[fresh], now[fresh]
        own, speeds = kept[:, :OWN_INPUTS].copy(), kept[:, OWN_INPUTS:].copy()
        speeds[:, :3] += self._speed_gains[:3] * (np.abs(wrapped(asked - own[:, :1], self._periods)) - speeds[:, :3])
        own[:, COMMAND] = self._keep @ own[:, COMMAND] + self._take * asked
        own[:, PLAY] = np.minimum(np.maximum(own[:, PLAY], own[:, 2:3] - self._backlash), own[:, 2:3] + self._backlash)
        smooth = own[:, SMOOTH_PLAY].reshape(batch, 3, len(BACKLASHES), -1)
        own[:, SMOOTH_PLAY] = (smooth + self._smoothing[..., None] * (own[:, None, PLAY] - smooth)).reshape(
            batch, -1, self._features
        )
        leads = (1 - self._smoothing) * (signals[:, 1:] + wrapped(now - signals[:, 0], self.signal_periods)[:, None])
        levels = np.stack([now, now - leads[:, 2]], 1)
        shared = np.concatenate([np.minimum(np.maximum(levels, self._low), self._high), leads], 1)
        move = wrapped(observed - previous, self._periods)
        activity = np.abs(leads[:, 1, : self._commands]) @ self._activity
        unrest = np.concatenate([activity[:, None], np.exp(-rows[:, None] * self._start_gains, dtype=np.float32)], 1)
        inputs = Inputs(own, shared.reshape(batch, -1), speeds, unrest, move)

        following = np.concatenate([own, speeds], 1)
        following[:, READINGS.start + 1 : READINGS.stop] = own[:, READINGS.start : READINGS.stop - 1]
        following[:, READINGS.start] = 0
        following[:, :OWN_INPUTS] -= move[:, None]
        following[:, SHORT_AVERAGE:OWN_INPUTS] *= 1 - self._smoothing[1:]
        following[:, -2:] += self._speed_gains[3:] * (np.abs(move)[:, None] - speeds[:, 3:])
        return np.concatenate([following.reshape(batch, -1), now, leads.reshape(batch, -1)], 1), inputs
