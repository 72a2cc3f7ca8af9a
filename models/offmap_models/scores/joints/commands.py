"""Which command drives which reading. Datasets differ in their order, number and units, so it is learned."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.regression import slope
from offmap_models.scores.features import feature_keys, feature_names, feature_periods, wrapped
from offmap_models.scores.joints.readings import resting, usual_spreads
from offmap_models.scores.source import Outputs, Run

# A policy's torques also correlate with the readings that it reacts to, but less than this.
_LEAST_AGREEMENT, _CLOSE_AGREEMENT = 0.8, 0.95
_LEAST_AGREEMENT_BY_NAME = 0.3
_LEAST_AGREEMENT_OF_MOVES = 0.3
_MOVE_ROWS = 15
_COPIED_SHARE = 0.95
# A joint at rest lies this near its command, as a share of the busy joints' spread.
_AT_REST = 0.25


class Drivers(NamedTuple):
    """For each feature, the number of the `command` that it follows, or -1, and that command's `gain` and `offset` in
    the feature's units. For each command, whether it is `copied` from a reading, and so predicts nothing.
    """

    command: Array
    gain: Array
    offset: Array
    copied: Array

    def goals(self, commands: Array) -> Array:
        """Each feature's command, in the feature's units. One with no command gets its mean."""
        return np.asarray(self._chosen(commands) * self.gain + self.offset)

    def as_sent(self, commands: Array) -> Array:
        """Like `goals`, but with no offset where the units are the same."""
        return np.where(self.gain == 1, self._chosen(commands), self.goals(commands))

    def _chosen(self, commands: Array) -> Array:
        return commands[:, self.command] if commands.shape[1] else np.zeros((len(commands), 1), commands.dtype)


def commands_of(spaces: Spaces, steps: Steps, prediction: Outputs) -> Array:
    return steps["action"] if spaces.actions.kind == "continuous" else prediction["action_code"]


def drivers_in(spaces: Spaces, nominal: Sequence[Run]) -> Drivers:
    runs = [(run.prediction["observed"][1:], run.steps["action"][1:]) for run in nominal if len(run.steps) > 2]
    return find_drivers(spaces, runs)


def find_drivers(spaces: Spaces, runs: Sequence[tuple[Array, Array]]) -> Drivers:
    """From each run's readings and commands, [rows, features] and [rows, commands], without its row 0."""
    periods = feature_periods(spaces)
    readings, commands = (np.concatenate(part) for part in zip(*runs, strict=True))
    index, gain, offset = np.full(len(periods), -1), np.zeros(len(periods)), readings.mean(0)
    if spaces.actions.kind == "discrete" or not commands.shape[1]:
        return Drivers(index, gain, offset, np.zeros(commands.shape[1], bool))
    copied = copied_commands(runs)
    levels = _correlation(readings, commands)
    for feature in np.flatnonzero(periods):
        # Angles agree if they stay close on the circle.
        levels[feature] = np.cos(2 * np.pi * (readings[:, [feature]] - commands) / periods[feature]).mean(0).clip(0)
    moved = (
        np.concatenate([part[_MOVE_ROWS:] - part[:-_MOVE_ROWS] for part in parts]) for parts in zip(*runs, strict=True)
    )
    moves = np.where(periods[:, None] > 0, 1, _correlation(*moved) * np.sign(levels))
    namesakes = _namesakes(spaces)
    in_step = (np.abs(levels) > _LEAST_AGREEMENT) & (moves > _LEAST_AGREEMENT_OF_MOVES)
    # A joint that friction mostly holds still agrees with its command's level, but hardly with its small moves.
    agrees = (in_step | (np.abs(levels) > np.where(namesakes, _LEAST_AGREEMENT_BY_NAME, _CLOSE_AGREEMENT))) & ~copied
    for feature in np.flatnonzero(agrees.any(1)):
        best = np.argmax(agrees[feature] * (np.abs(levels[feature]) + moves[feature] + namesakes[feature]))
        line = (1, 0) if periods[feature] else _line(commands[:, best], readings[:, feature])
        index[feature], (gain[feature], offset[feature]) = best, line
    # An idle joint agrees with nothing. Its command has its name, or lies beside those of the joints next to it.
    idle = resting([run for run, _ in runs], feature_keys(spaces))
    busy = np.flatnonzero((gain == 1) & ~idle)
    near = _AT_REST * usual_spreads(readings.std(0), feature_keys(spaces), (gain == 1) & ~idle)
    for feature in np.flatnonzero(idle & (index < 0) & (near > 0)):
        beside = busy[np.abs(busy - feature).argmin()]
        best = namesakes[feature].argmax() if namesakes[feature].any() else index[beside] + feature - beside
        if 0 <= best < len(copied) and best not in index and not copied[best]:
            gaps = wrapped(readings[:, feature] - commands[:, best], periods[feature])
            if np.abs(gaps).mean() < near[feature]:
                index[feature], gain[feature], offset[feature] = best, 1, np.median(gaps)
    return Drivers(index, gain, offset, copied)


def _line(commands: Array, readings: Array) -> tuple[float, float]:
    """A gain near 1 means the same units, and is better taken as exactly 1 than estimated from a narrow range."""
    gain = slope(commands, readings)
    gain = 1.0 if 0.5 < gain < 1.5 else gain
    return gain, float(np.median(readings - gain * commands))


def _namesakes(spaces: Spaces) -> Array:
    """[features, commands]: whether the command's name holds the feature's, as `cmd_pitch` holds `pitch`."""
    commands = [_words(name) for name in spaces.actions.names or [""] * len(spaces.actions.low)]
    return np.array(
        [[bool(words) and words <= each for each in commands] for words in map(_words, feature_names(spaces))]
    )


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _correlation(readings: Array, commands: Array) -> Array:
    left, right = (part - part.mean(0) for part in (readings, commands))
    sizes = np.outer(np.linalg.norm(left, axis=0), np.linalg.norm(right, axis=0))
    return np.asarray(left.T @ right / np.maximum(sizes, 1e-30))


def copied_commands(runs: Sequence[tuple[Array, Array]]) -> Array:
    """Some datasets log a reading, or its change, as the action. A live policy's commands will not equal it."""
    pairs = [(x[1:], x[:-1], np.diff(x, axis=0), u[1:], np.diff(u, axis=0)) for x, u in runs]
    *candidates, commands, changes = (np.concatenate(part) for part in zip(*pairs, strict=True))
    rounding = 1e-6 * np.abs(candidates[0]).max(0)
    copied = np.zeros(commands.shape[1], bool)
    for command in np.flatnonzero(changes.any(0)):
        rows = np.flatnonzero(changes[:, command])
        rows = rows[:: len(rows) // 500 + 1]
        equal = (np.abs(values[rows] - commands[rows, command, None]) <= rounding for values in candidates)
        copied[command] = max(each.mean(0).max() for each in equal) > _COPIED_SHARE
    return copied


def in_feature_units(drivers: Drivers, commands: Array, readings: Array, periods: Array) -> Array:
    """How far each feature's command lies from its reading. A feature with no command is compared with its mean."""
    return wrapped(drivers.goals(commands) - readings, periods)
