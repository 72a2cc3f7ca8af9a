"""The score source: each fault's match with the errors, averaged over time, and the errors' size."""

from collections.abc import Sequence

import numpy as np

from offmap.errors import InputError
from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.compiled import floats
from offmap_models.detection.accumulators import average_path
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.dynamics.evidence import LARGEST_MATCH, LARGEST_WEIGHT, average, sum_hypotheses, weigh
from offmap_models.scores.dynamics.hypotheses import Hypotheses
from offmap_models.scores.features import ONE_REPEAT, RARELY, feature_keys, feature_names, has_fault_tests
from offmap_models.scores.source import Fit, Outputs, Run, Traces
from offmap_models.worlds.dynamics.config import LONGEST_DELAY

# Each score is the largest of a group of averages. These are the steps that they remember.
_SPANS = {"motor": 48, "delay": 48, "bias": 48, "push": 48}
_SPANS |= {"noise": 16, "jump": 1, "stuck": 8, "size": 3, "lasting_size": 24}
_WEIGHED = ("fault_signals", "fault_matches", "observed", "previous", "activity")
_SIGNED = ("motor", "bias", "push")
# An average is scaled so that its nominal peak is at most this, or one with rare spikes would drown its group.
_NOMINAL_PEAK = 10.0
# In a state that training seldom saw, the model's own lasting error looks like a sensor's bias.
_BIAS_MARGIN = 2.0
# A motor that warms up gives this much more or less. Its lowest limit leaves room for that, on top of its noise.
_MOTOR_TOLERANCE, _LEAST_MOTOR_LIMIT = 0.03, 6.0
_LEAST_DEVIATION = 0.3
_CLEARLY_STUCK = 4.0


def _groups(spaces: Spaces) -> Array:
    """The number of the score that each average belongs to."""
    actions, features = spaces.actions, len(feature_keys(spaces))
    motors = actions.width + (actions.width > 1) if actions.kind == "continuous" else 0
    return np.repeat(np.arange(len(_SPANS)), [motors, LONGEST_DELAY, *[features] * 5, 1, 1])


def _weighed(prediction: Outputs, usual_signals: Array, never_rests: Array) -> tuple[Array, Array]:
    """Each average's terms, [rows, regimes, averages], and the misfits, [rows, regimes]."""
    rows, regimes, faults = prediction["fault_signals"].shape
    terms = np.empty((rows, regimes, faults + 3 * never_rests.shape[1] + 2), np.float32)
    misfits = np.empty((rows, regimes), np.float32)
    signals, matches, observed, previous, activity = (prediction[name] for name in _WEIGHED)
    weigh(signals, matches, observed, previous, activity, usual_signals, never_rests, terms, misfits)
    return terms, misfits


def _ones(example: Outputs) -> tuple[Array, Array]:
    _, regimes, faults = example["fault_signals"].shape
    return np.ones((regimes, faults), np.float32), np.ones((regimes, example["observed"].shape[1]), np.float32)


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit | None:
    """Each regime's network is measured on the runs that it predicts best."""
    runs = [run.prediction for run in nominal if len(run.steps) > 1]
    if not runs or not has_fault_tests(runs[0]):
        return None
    groups, ones = _groups(spaces), _ones(runs[0])
    best = np.array([_weighed(run, *ones)[1][1:].sum(0, dtype=float).argmin() for run in runs])
    fits = {
        regime: _fit_regime([run for run, own in zip(runs, best, strict=True) if own == regime], regime, groups)
        for regime in np.unique(best)
    }
    # Measured on another regime's runs, a network would get scales so wide that it accepted anything.
    commonest = fits[np.bincount(best).argmax()]
    rows = [fits.get(regime, commonest) for regime in range(len(ones[0]))]
    return {name: np.stack([row[name] for row in rows]) for name in commonest} | {"groups": groups}


def _fit_regime(runs: Sequence[Outputs], regime: int, groups: Array) -> Fit:
    signals = np.concatenate([run["fault_signals"][1:, regime] for run in runs])
    usual_signals = np.maximum(np.median(signals, axis=0), signals.mean(0) / LARGEST_WEIGHT) + 1e-12
    never_rests = np.concatenate([(run["observed"] == run["previous"])[1:] for run in runs]).mean(0) < RARELY
    weights = [ones * own for ones, own in zip(_ones(runs[0]), (usual_signals, never_rests), strict=True)]
    terms = [_weighed(run, *weights)[0][1:, regime] for run in runs]
    every_term = np.concatenate(terms)
    means, spans = every_term.mean(0, dtype=float), np.array(list(_SPANS.values()))[groups]
    scales = _LEAST_DEVIATION / np.sqrt(2 * spans - 1)
    for span in np.unique(spans):
        own = spans == span
        averages = np.concatenate([average_path((run - means)[:, own], 1 / span) for run in terms])
        scales[own] = np.max([scales[own], averages.std(0), np.abs(averages).max(0) / _NOMINAL_PEAK], axis=0)
    if len(motors := np.flatnonzero(groups == 0)):
        # Weaker motors also look like a delay or a push, as far as those faults' terms go with the motors' match.
        match = np.concatenate([run["fault_matches"][1:, regime, motors[-1]] for run in runs])
        match, of_faults = match.clip(-LARGEST_MATCH, LARGEST_MATCH), every_term[:, : signals.shape[1]]
        effects = np.abs((signals[:, motors[-1]] * match) @ of_faults) / (match @ match + 1e-12)
        effects[motors] = (signals * np.minimum(signals / usual_signals, LARGEST_WEIGHT)).mean(0)[motors]
        scales[: len(effects)] += _MOTOR_TOLERANCE * effects / _LEAST_MOTOR_LIMIT
    return {"usual_signals": usual_signals, "never_rests": never_rests.astype(float), "means": means, "scales": scales}


class DynamicsScores:
    """The state holds, for each regime, the averages, the `Hypotheses`' memory and a slow sum of its misfit."""

    def __init__(self, spaces: Spaces, fit: Fit) -> None:
        groups, names, features = _groups(spaces), np.array(list(_SPANS)), len(feature_keys(spaces))
        present, score_of = np.unique(groups, return_inverse=True)
        widths = {"usual_signals": len(groups) - 3 * features - 2, "never_rests": features}
        widths |= {"means": len(groups), "scales": len(groups)}
        self._shape = (len(fit["means"]), widths["usual_signals"])
        # Compiled code checks no index, so the sizes are checked here.
        *self._weights, means, self._scales = (
            floats(fit[name]).reshape(self._shape[0], width) for name, width in widths.items()
        )
        rates, signed = 1 / np.array(list(_SPANS.values()), np.float32)[groups], np.isin(names[groups], _SIGNED)
        self._averaging = means, self._scales, rates, signed, score_of.astype(np.int64)
        self._spaces, self._of_stuck = spaces, names[groups] == "stuck"
        self._motors, self._features = int(np.sum(groups == 0)), features
        self._hypotheses = Hypotheses(spaces, self._motors, LONGEST_DELAY, features)
        self.specs = tuple(
            ScoreSpec(
                f"dynamics.{name}",
                side="prior",
                statistic=str(name),
                floor={"stuck": ONE_REPEAT, "motor": _LEAST_MOTOR_LIMIT}.get(name, -np.inf),
                slack=_NOMINAL_PEAK / 4,
                margin=_BIAS_MARGIN if name == "bias" else 1.0,
            )
            for name in names[present]
        )
        self.state_size = len(means) * (len(groups) + self._hypotheses.memory_size + 1)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        signals, matches = prediction["fault_signals"], prediction["fault_matches"]
        if signals.shape[1:] != self._shape:
            raise InputError("the calibration is damaged, and does not fit the model's regimes")
        following, (terms, misfits) = state.copy(), _weighed(prediction, *self._weights)
        by_regime, scores = following.reshape(*misfits.shape, -1), np.empty((len(rows), len(self.specs)), np.float32)
        candidates = np.empty((*misfits.shape, len(self.specs)), np.float32)
        average(by_regime, rows, terms, misfits, *self._averaging, candidates, scores)
        sum_hypotheses(by_regime, terms.shape[2], signals, matches, self._motors, self._features)
        return following, scores

    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        errors = np.abs(prediction["fault_matches"][..., -self._features :])
        best = errors[np.arange(len(rows)), errors.max(2).argmin(1)]
        return Traces(prediction["prior"], np.full_like(best, np.nan), best)

    def diagnose(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding | None:
        row, observed = int(rows[0]), prediction["observed"][0]
        by_regime = self.step(state, steps, rows, prediction)[0].reshape(len(self._scales), -1)
        averages, memory = np.split(by_regime, [len(self._of_stuck)], axis=1)
        # Under a fault the wrong regime may have the lower scores, but not the better fit over the last seconds.
        regime = memory[:, -1].argmin()
        stuck = (averages / self._scales)[regime, self._of_stuck] * (observed == prediction["previous"][0])
        if stuck.max() < _CLEARLY_STUCK:
            return self._hypotheses.best(memory[regime, :-1], row, observed)
        feature = int(stuck.argmax())
        return Finding(
            kind="repeats",
            key=feature_keys(self._spaces)[feature],
            feature=feature_names(self._spaces)[feature],
            observed=float(observed[feature]),
            expected=float(prediction["prior"][0, feature]),
        )

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        return self.diagnose(state, steps, rows, prediction) or Finding(kind="unexplained")


load = DynamicsScores
