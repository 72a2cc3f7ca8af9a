"""Checking the sensor's time against the model's rate, so that lost steps are never blamed on a joint.

A short gap restarts the model's and the scores' memory. A long gap, or a lasting other rate, halts the agent.
"""

from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array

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
    """`times` are NaN where none was given. The state is zero at row 0."""
    known = np.isfinite(times)
    if not known.any() and not state.any():
        return Timing(state, rows, known, known)
    whole, fraction = np.divmod(np.where(known, times, 0) % _WRAP, 1)
    seconds = (whole + 1 - state[:, _WHOLE] + fraction - state[:, _FRACTION] + _WRAP / 2) % _WRAP - _WRAP / 2
    periods = np.where(known & (state[:, _WHOLE] > 0), seconds * rate, 1)
    vote, late = (periods > OTHER_RATE) * 1.0 - (periods < 1 / OTHER_RATE), periods > _LATE_PERIODS
    following = np.empty_like(state)
    following[:, _WHOLE], following[:, _FRACTION] = (whole + 1) * known, fraction
    following[:, _VOTE] = state[:, _VOTE] + _VOTE_GAIN * (vote - state[:, _VOTE])
    following[:, _RUN] = np.where(vote * state[:, _RUN] > 0, state[:, _RUN], 0) + vote
    long_gap = np.abs(periods) > max(_LONG_GAP_PERIODS, _LONG_GAP_SECONDS * rate)
    since = np.where(state[:, _RESTARTED] > 0, state[:, _RESTARTED], np.inf)
    restart = long_gap | ((periods > RESTART_PERIODS) & (since > _ROWS_BETWEEN_RESTARTS))
    following[:, _RESTARTED] = np.where(restart, 1, state[:, _RESTARTED] + (state[:, _RESTARTED] > 0))
    odd = late | long_gap | (np.abs(following[:, _RUN]) >= 2)
    following[:, _SPOILED] = np.where(odd, _ROWS_SPOILED, np.maximum(state[:, _SPOILED] - 1, 0))
    following[:, _INTERVAL] = np.where(odd, periods / rate, state[:, _INTERVAL])
    own_rows = np.where(following[:, _RESTARTED] > 0, following[:, _RESTARTED] - 1, rows).astype(rows.dtype)
    halts = long_gap | ((np.abs(following[:, _VOTE]) > _MAJORITY) & (vote != 0))
    return Timing(following, own_rows, halts, halts | (following[:, _SPOILED] > 0))


def timing_finding(rate: float, state: Array, row: int) -> Finding:
    """From one agent's state after a suspect step. `observed` and `expected` are intervals in seconds."""
    run, interval = int(abs(state[_RUN])), float(state[_INTERVAL])
    if run >= 2 or abs(state[_VOTE]) > _MAJORITY:
        return Finding(kind="rate", first_step=row + 1 - run, observed=interval, expected=1 / rate)
    return Finding(
        kind="gap", first_step=row - _ROWS_SPOILED + int(state[_SPOILED]), observed=interval, expected=1 / rate
    )
