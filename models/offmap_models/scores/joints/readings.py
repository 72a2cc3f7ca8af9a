"""Readings that the logs show at rest, and readings that move in jerks. Both say less than one that moves smoothly."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array

SLOW = 0.4
"""A reading rests if it has under this share of its spread within a run."""
# Noise is all that is left of a reading whose spread is under this share of its neighbours', and that of a few steps.
_TINY, _FEW_STEPS = 0.02, 3
# A coarse reading repeats in this share of the steps, even in the fastest fifth of its travel over a few of them.
_REPEATS, _FASTEST, _AROUND = 0.25, 0.8, 2


def spread_within(runs: Sequence[Array]) -> Array:
    return np.asarray(np.concatenate([run - run.mean(0) for run in runs]).std(0))


def usual_spreads(spreads: Array, keys: Sequence[str], busy: Array) -> Array:
    """For each feature, the median over the `busy` features of its key, or 0 if there is none."""
    own = {key: spreads[busy & (np.array(keys) == key)] for key in set(keys)}
    medians = {key: np.median(each) if len(each) else 0.0 for key, each in own.items()}
    return np.array([medians[key] for key in keys])


def resting(runs: Sequence[Array], keys: Sequence[str]) -> Array:
    """Which readings are parked, or change as slowly as a temperature, or show nothing but noise."""
    spreads, steps = np.concatenate(runs).std(0), np.abs(np.concatenate([np.diff(run, axis=0) for run in runs]))
    slow, usual_steps = spread_within(runs) <= SLOW * spreads, steps.sum(0) / np.maximum((steps > 0).sum(0), 1)
    return np.asarray(
        slow | (spreads < np.minimum(_TINY * usual_spreads(spreads, keys, ~slow), _FEW_STEPS * usual_steps))
    )


def coarse(runs: Sequence[Array]) -> Array:
    """Which readings hold and then snap, as a hand's do that are sampled more slowly than the loop runs."""
    span = 2 * _AROUND + 1
    travel = np.abs(np.concatenate([run[span:] - run[:-span] for run in runs]))
    repeats = np.concatenate([np.diff(run, axis=0)[_AROUND:-_AROUND] == 0 for run in runs])
    fast = travel > np.quantile(travel, _FASTEST, axis=0)
    return np.asarray((repeats & fast).sum(0) > _REPEATS * fast.sum(0))
