"""Checking the sensor's time against the model's rate, so that lost steps are never blamed on a joint.

A short gap restarts the model's and the scores' memory. A long gap, or a lasting other rate, halts the agent.
"""

import math
from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array
from offmap_models.common.compiled import Flags1, Floats2, Ints1, Seconds, compiled

RESTART_PERIODS = 2.5
"""A longer interval, in periods of the model's rate, is too long to predict across."""
_LATE_PERIODS = 1.5
_LONG_GAP_PERIODS, _LONG_GAP_SECONDS = 5, 0.25
# A restart leaves the agent unwatched for a few steps, so frequent gaps get none.
_ROWS_BETWEEN_RESTARTS = 60
_ROWS_SPOILED = 15
# Each interval votes if it is off by this factor. A large majority of the recent ones means another rate.
OTHER_RATE, _VOTE_GAIN, _MAJORITY = 1.2, 1 / 15, 0.7
# Float32 holds a time to the microsecond if it is split in two, and wraps at this many seconds.
_WRAP = 1 << 20

_WHOLE, _FRACTION, _VOTE, _RESTARTED, _SPOILED, _INTERVAL, _RUN = range(7)
STATE_SIZE = 7


class Timing(NamedTuple):
    """`rows` count from the last restart. In a step that is `suspect`, any score may be high through timing alone."""

    state: Array
    rows: Array
    halts: Array
    suspect: Array


def check_timing(rate: float, state: Array, times: Array, rows: Array) -> Timing:
    """`times` are NaN where none was given. At row 0 the state is ignored."""
    timing = Timing(state.copy(), rows.astype(np.int64), np.empty(len(rows), bool), np.empty(len(rows), bool))
    _advance(float(rate), times, *timing)
    return timing


@compiled
def _advance(rate: float, times: Seconds, states: Floats2, rows: Ints1, halts: Flags1, suspect: Flags1) -> None:
    for agent in range(len(rows)):
        state, known = states[agent], math.isfinite(times[agent])
        if rows[agent] == 0:
            state[:] = 0
        whole, fraction = divmod(times[agent] % _WRAP if known else 0.0, 1.0)
        seconds = (whole + 1 - state[_WHOLE] + fraction - state[_FRACTION] + _WRAP / 2) % _WRAP - _WRAP / 2
        periods = seconds * rate if known and state[_WHOLE] > 0 else 1.0
        state[_WHOLE], state[_FRACTION] = (whole + 1) * known, fraction
        vote = 1 if periods > OTHER_RATE else -1 if periods < 1 / OTHER_RATE else 0
        state[_VOTE] += _VOTE_GAIN * (vote - state[_VOTE])
        state[_RUN] = (state[_RUN] if vote * state[_RUN] > 0 else 0) + vote
        long_gap = abs(periods) > max(_LONG_GAP_PERIODS, _LONG_GAP_SECONDS * rate)
        if long_gap or (periods > RESTART_PERIODS and not 0 < state[_RESTARTED] <= _ROWS_BETWEEN_RESTARTS):
            state[_RESTARTED] = 1
        elif state[_RESTARTED] > 0:
            state[_RESTARTED] += 1
        if state[_RESTARTED] > 0:
            rows[agent] = state[_RESTARTED] - 1
        if periods > _LATE_PERIODS or long_gap or abs(state[_RUN]) >= 2:
            state[_SPOILED], state[_INTERVAL] = _ROWS_SPOILED, periods / rate
        else:
            state[_SPOILED] = max(state[_SPOILED] - 1, 0)
        halts[agent] = long_gap or (abs(state[_VOTE]) > _MAJORITY and vote != 0)
        suspect[agent] = halts[agent] or state[_SPOILED] > 0


def timing_finding(rate: float, state: Array, row: int) -> Finding:
    """From one agent's state after a suspect step. `observed` and `expected` are intervals in seconds."""
    run, interval = int(abs(state[_RUN])), float(state[_INTERVAL])
    if run >= 2 or abs(state[_VOTE]) > _MAJORITY:
        return Finding(kind="rate", first_step=row + 1 - run, observed=interval, expected=1 / rate)
    return Finding(
        kind="gap", first_step=row - _ROWS_SPOILED + int(state[_SPOILED]), observed=interval, expected=1 / rate
    )
