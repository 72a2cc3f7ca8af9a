"""Fitting the joints' predictor: what drives each feature, its servo, and then its regressions."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.scores.features import feature_keys, feature_periods, has_fault_tests
from offmap_models.scores.joints import history
from offmap_models.scores.joints.commands import Drivers, commands_of, find_drivers, in_feature_units
from offmap_models.scores.joints.errors import STATISTICS
from offmap_models.scores.joints.history import History, Inputs
from offmap_models.scores.joints.readings import coarse, resting, spread_within, usual_spreads
from offmap_models.scores.joints.regressions import HORIZONS, Regressions, held_out_errors
from offmap_models.scores.joints.servo import DIRECT, Servos
from offmap_models.scores.joints.servo_fitting import fit_servos, servo_gains
from offmap_models.scores.source import Fit, Run

SETTLING_ROWS = 10
"""The averages need this long to forget that the robot was taken to be at rest."""
_PIECE_ROWS, _MOST_STEPPED_ROWS = 500, 60_000
_MOST_ROWS, _MOST_VALUES = 12_000, 30_000_000
# Some joints rest so still that a touch would be hundreds of their errors. As shares of a feature's spread.
LEAST_ERRORS = (0.004, 0.03, 0.03, 0.03)

# A servo is kept if it leaves at most this share of the held-out error.
_HELPS = 0.9
# What one step at 30 Hz can add to `stuck` and `unanswered`.
_MOST_TRAVEL = 0.5
# An idle joint's command moves by at most this many of its tracking errors.
_IDLE_TRAVEL = 4
# An error of this share of its size is usual, however well the logs were predicted.
_USUAL_ERROR = 0.25


def shortest_run(rate: float | None) -> int:
    """In rows. The regressions learn nothing from a shorter one."""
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
    rests, travel = resting([own for own, _ in pieces], keys), spread_within([drivers.goals(u) for _, u in pieces])
    idle = follows & rests & (travel <= _IDLE_TRAVEL * tracking.std(0))
    spread = np.maximum(spread, idle * usual_spreads(spread, keys, follows & ~idle))
    fitted = drivers._asdict() | {"backlash": backlash, "low": signals.min(0), "high": signals.max(0), "spread": spread}
    fitted["most_travel"] = np.array(_MOST_TRAVEL / history.stretch(spaces.rate))
    fitted["has_level"] = follows | ((periods == 0) & ~rests)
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
        helps = held_out_errors(inputs, numbers % 2 == 1) < _HELPS * held_out_errors(plain, numbers % 2 == 1)
        fitted["servo"] = np.where(helps, fitted["servo"], direct)
        of_servos = ("own", "speeds", "strain", "doubt")
        inputs = inputs._replace(**{n: np.where(helps, getattr(inputs, n), getattr(plain, n)) for n in of_servos})
    regressions = Regressions(inputs, drivers, fitted, load_history(spaces, fitted).signal_periods)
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
    length, shortest = int(_PIECE_ROWS * stretch), shortest_run(spaces.rate) - 2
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
