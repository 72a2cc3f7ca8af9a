"""Noticing a log whose actions are off by one row.

A finding can refuse a log, and a correct log must not be refused, so each test asks for a wide margin.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Steps, is_image
from offmap_models.checks.sampling import sample, scorable
from offmap_models.engines.selection import open_engine
from offmap_models.logs.episode import Episode
from offmap_models.logs.options import Timing
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.scores.scorer import Scorer
from offmap_models.storage.model_folder import Model

_CLEARLY = 4
_LEAST_FREEDOM = 0.1
_MOST_FEATURES = 400
_MOST_CLASSES = 32
_FEWEST_EPISODES = 4
_KL_MARGIN = 0.7


class _Transitions(NamedTuple):
    """For rows t: x_{t-1}, x_t - x_{t-1}, and the actions in rows t - 2 to t + 1."""

    before: Array
    change: Array
    earliest: Array
    earlier: Array
    logged: Array
    later: Array


def shift_by_regression(episodes: Sequence[Episode]) -> Timing | None:
    """From the vector keys, with no model: which row's action explains a row's change, by least squares."""
    if not (runs := vector_runs(episodes)):
        return None
    parts = [(x[1:-2], np.diff(x, axis=0)[1:-1], np.r_[u[1:2], u[1:-3]], u[1:-2], u[2:-1], u[3:]) for x, u in runs]
    data = _Transitions(*map(np.concatenate, zip(*parts, strict=True)))
    half = len(data.change) // 2
    if half < data.before.shape[1] + 2 * data.logged.shape[1] + 5:
        return None
    # Both halves must agree, or one rare action beside one rare event would do.
    halves = [_Transitions(*(array[rows] for array in data)) for rows in (slice(half), slice(half, None))]
    if (explained := np.all([_better(part, part.earlier) for part in halves], 0)).any():
        # A logger is off by exactly one row. A servo that lags answers to older commands as well.
        lags = _unexplained(data, data.earliest) < _CLEARLY * _unexplained(data, data.earlier)
        return None if lags[explained].all() or _acts_late(runs, data, explained) else "next"
    if np.all([_better(part, part.later) for part in halves], 0).any() and not _is_feedback(data):
        return "previous"
    return None


@np.errstate(all="ignore")
def vector_runs(episodes: Sequence[Episode]) -> list[tuple[Array, Array]]:
    """The features and actions of a sample. A discrete action becomes one-hot."""
    if not episodes or not math.prod(episodes[0].columns["action"].shape):
        return []
    columns = episodes[0].columns
    sizes = {key: math.prod(columns[key].shape) for key in episodes[0].keys if not is_image(*columns[key])}
    if not (keys := [key for key, size in sizes.items() if 0 < size <= _MOST_FEATURES]):
        return []
    names, runs = [*keys, "action"], []
    alike = [e for e in episodes if e.rows > 3 and all(e.columns.get(name) == columns[name] for name in names)]
    for episode in sample(alike, 32, 4000):
        pieces = list(episode.read(names))
        *parts, actions = (np.concatenate([rows[n] for rows in pieces]).reshape(episode.rows, -1) for n in names)
        x, u = np.concatenate(parts, 1, dtype=float)[:, :_MOST_FEATURES], actions.astype(float)
        u[0] = np.nan_to_num(u[0])
        # A log that holds the action chosen next has none in its last row.
        if not np.isfinite(u[-1]).all():
            u[-1] = u[-2]
        if (np.abs(x) < 1e30).all() and (np.abs(u) < 1e30).all():
            runs.append((x, u))
    if runs and runs[0][1].shape[1] == 1:
        values = np.unique(np.concatenate([u[1:] for _, u in runs]))
        if 2 < len(values) <= _MOST_CLASSES:
            return [(x, (u == values).astype(float)) for x, u in runs]
    return runs


def least_squares(inputs: Array, targets: Array) -> tuple[Array, Array]:
    """Least-squares slopes, and the variance that they leave in each target."""
    scale = inputs.std(0) + 1e-7 * np.abs(inputs).max(0) + 1e-30
    standard, centred = (inputs - inputs.mean(0)) / scale, targets - targets.mean(0)
    slopes = np.linalg.lstsq(standard, centred, rcond=1e-6)[0]
    return slopes / scale[:, None], (centred - standard @ slopes).var(0) + 1e-4 * targets.var(0)


def _unexplained(data: _Transitions, actions: Array) -> Array:
    rounding = 1e-6 * np.abs(data.before).max(0) + 1e-30
    variance: Array = least_squares(np.c_[data.before, actions], data.change)[1] + rounding**2
    return variance


def _better(data: _Transitions, shifted: Array) -> Array:
    """The features that shifted actions explain clearly better. None, if the logged ones explain any better."""
    gain = _unexplained(data, data.logged) / _unexplained(data, shifted)
    # An action that the state dictates adds nothing to it, wherever it is logged.
    free = least_squares(data.before, data.logged)[1].sum() > _LEAST_FREEDOM * data.logged.var(0).sum()
    return np.asarray((gain > _CLEARLY) & (gain.min() > 0.5) & free)


def _is_feedback(data: _Transitions) -> bool:
    """A policy's reaction to a row explains that row's noise too. Unlike a cause, it shows in that row alone."""
    after = data.before + data.change
    return bool(
        (least_squares(after, data.later)[1] <= 2 * least_squares(np.c_[after, data.before], data.later)[1]).all()
    )


def _acts_late(runs: list[tuple[Array, Array]], data: _Transitions, features: Array) -> bool:
    """An actuator that takes a step to act looks like a shifted log, except at an episode's start.

    There a shifted log has a real action in row 0 or, if that was blanked, a row 1 that nothing explains.
    """
    opening = np.array([u[0] for _, u in runs])
    if np.ptp(opening, axis=0).any() or _is_real(opening[0], data.logged):
        return False
    if len(runs) < _FEWEST_EPISODES:
        return True
    slopes, unexplained = least_squares(np.c_[data.before, data.earlier], data.change)
    starts, moves = np.array([x[0] for x, _ in runs]), np.array([x[1] - x[0] for x, _ in runs])
    # Until its first command arrives, a motor gives no torque, and a servo holds still.
    surprise = np.minimum((moves - starts @ slopes[: starts.shape[1]]).var(0), moves.var(0))
    return bool((surprise <= _CLEARLY * unexplained)[features].all())


def _is_real(action: Array, taken: Array) -> bool:
    """Whether this is no placeholder, such as zeros, -1 or the first class."""
    return bool(action[1:].any() or (action[0] and len(action) == 1 and action[0] >= taken.min()))


def shift_by_model(model: Model, episodes: Sequence[Episode]) -> Timing | None:
    """For pixels: whether the model is much less surprised by nearly every episode, with its actions shifted."""
    if not model.spaces.actions.low or all(key.kind != "image" for key in model.spaces.observations.values()):
        return None
    whole = [episode for episode in episodes if not episode.first_step]
    runs = scorable(model, [episode.head(40) for episode in sample(whole, 8, 320)])
    if sum(map(len, runs)) < 40 or "kl" not in (scorer := Scorer(open_engine(model, 0), model.spaces)).names:
        return None

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        scored = scorer.score(states, steps, rows)
        return scored.states, {"kl": scored.scores[:, scorer.names.index("kl")]}

    start = np.zeros(scorer.state_size, np.float32)
    tracks = (EpisodeCursor(iter([_shifted(steps, by)]), start) for by in (0, 1, -1) for steps in runs)
    logged, *others = np.reshape([result["kl"][2:].mean() for result in run_batched(step, tracks)], (3, -1))
    shifts: tuple[Timing, Timing] = ("next", "previous")
    for shift, kl in zip(shifts, others, strict=True):
        if kl.sum() < _KL_MARGIN * logged.sum() and np.mean(kl < logged) > 0.8:
            return shift
    return None


def _shifted(steps: Steps, by: int) -> Steps:
    """All but the last row, with the actions moved down `by` rows."""
    shifted = steps[:-1].copy()
    shifted["action"] = np.roll(steps["action"], by, 0)[:-1]
    return shifted
