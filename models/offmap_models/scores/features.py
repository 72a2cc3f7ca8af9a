"""The features of all vector keys, side by side, and what the sources that predict them share."""

from collections.abc import Sequence

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.scores.source import Outputs, Run

USUAL_SHARE = 0.97
_MOST_ROWS = 50_000
# As a share of a feature's spread. A simulator has no noise, but an error that no real sensor could show is no fault.
LEAST_NOISE = 0.002
RARELY = 0.002
"""Of nominal steps. Flags, goals and coarse encoders repeat their readings far more often, and are not stuck."""
ONE_REPEAT = 8.0
"""The score of a reading that repeats by chance as it turns round, too seldom for a calibration to show it."""


def has_fault_tests(prediction: Outputs) -> bool:
    """Whether it is a dynamics model's."""
    return "fault_matches" in prediction


def vector_keys(spaces: Spaces) -> list[str]:
    return [name for name, key in spaces.observations.items() if key.kind == "vector"]


def feature_names(spaces: Spaces) -> list[str]:
    """A name that two keys share, as positions and velocities do, has its key in front."""
    keys = {name: spaces.observations[name] for name in vector_keys(spaces)}
    plain = [key.names[i] if key.names else f"{name}[{i}]" for name, key in keys.items() for i in range(key.width)]
    if len(set(plain)) == len(plain):
        return plain
    prefixed = [f"{key}.{name}" for key, name in zip(feature_keys(spaces), plain, strict=True)]
    return prefixed if len(set(prefixed)) == len(plain) else [f"{name}[{i}]" for i, name in enumerate(prefixed)]


def feature_keys(spaces: Spaces) -> list[str]:
    return [name for name in vector_keys(spaces) for _ in range(spaces.observations[name].width)]


def feature_periods(spaces: Spaces) -> Array:
    keys = [spaces.observations[name] for name in vector_keys(spaces)]
    return np.array([period for key in keys for period in key.periods or [0.0] * key.width])


def wrapped(differences: Array, periods: Array) -> Array:
    """The shorter way round, for the features that have a period."""
    if not periods.any():
        return differences
    return np.asarray(differences - periods * np.rint(differences / np.where(periods > 0, periods, 1)))


def features(steps: Steps, keys: list[str]) -> Array:
    observation = steps["observation"]
    return np.concatenate([observation[name] for name in keys], axis=1)


def transitions(nominal: Sequence[Run], names: Sequence[str]) -> list[Array]:
    """The named outputs in an even sample of the rows, none of them a row 0."""
    stride = -(-sum(len(run.steps) for run in nominal) // _MOST_ROWS)
    return [
        np.concatenate([run.prediction[name][1 + i % stride :: stride] for i, run in enumerate(nominal)], dtype=float)
        for name in names
    ]


def usual_size(errors: Array, observed: Array, previous: Array) -> Array:
    """Each feature's nominal error. One that mostly rests, like a gripper, is measured in the rows where it moves."""
    floor = LEAST_NOISE * observed.std(0) + 1e-5 * np.abs(observed).max(0) + 1e-9
    sizes, moves = np.quantile(np.abs(errors), USUAL_SHARE, axis=0), observed != previous
    for feature in np.flatnonzero(moves.any(0) & (moves.mean(0) < 0.5)):
        sizes[feature] = max(sizes[feature], np.quantile(np.abs(errors[moves[:, feature], feature]), USUAL_SHARE))
    return np.asarray(np.maximum(sizes, floor))


def likeliest_feature(
    spaces: Spaces, expected: Array, deviation: Array, repeat_rates: Array | None, row: int, prediction: Outputs
) -> Finding:
    """For one step. A stuck velocity spoils the prediction of a position by far more nominal errors than its own, so a
    reading that repeats, and seldom does, is blamed before the largest `deviation`.
    """
    observed = prediction["observed"][0]
    stuck = np.zeros(len(observed), bool)
    if row and repeat_rates is not None:
        stuck = (observed == prediction["previous"][0]) & (repeat_rates < RARELY)
    worst = np.lexsort((-np.nan_to_num(deviation), ~stuck))[0]
    return Finding(
        kind="repeats" if stuck[worst] else "unexpected",
        key=feature_keys(spaces)[worst],
        feature=feature_names(spaces)[worst],
        first_step=row,
        observed=float(observed[worst]),
        expected=float(expected[worst]),
    )
