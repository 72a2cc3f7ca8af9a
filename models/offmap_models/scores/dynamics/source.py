"""The score source: each fault's match with the errors, averaged over time, and the errors' size."""

from collections.abc import Sequence

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.dynamics.evidence import Evidence
from offmap_models.scores.dynamics.hypotheses import Hypotheses
from offmap_models.scores.features import feature_keys, feature_names
from offmap_models.scores.source import Fit, Outputs, Run

# Each score is the largest of a group of averages. These are the steps that they remember.
_SPANS = {"motor": 48, "delay": 48, "bias": 48, "push": 48}
_SPANS |= {"noise": 16, "jump": 1, "stuck": 8, "size": 3, "lasting_size": 24}
_SIGNED = ("motor", "bias", "push")
# No single step may fill an average: missed contacts give nominal errors heavy tails.
_LARGEST_MATCH = _LARGEST_WEIGHT = 6.0
# An average is scaled so that its nominal peak is at most this, or one with rare spikes would drown its group.
_NOMINAL_PEAK = 10.0
_LEAST_DEVIATION = 0.3
# A robot at rest repeats one small error, which is no new evidence. Below this activity a step counts for less.
_RESTING = 0.2
_CLEARLY_STUCK = 4.0
_MISFIT_KEEP = 0.995
# Of nominal steps. A reading that repeats more often, at a limit or by rounding, is never called stuck.
_RARELY = 0.002


def _groups(evidence: Evidence) -> Array:
    """The number of the score that each average belongs to."""
    sizes = [test.match.shape[-1] for test in evidence[:4]] + [evidence.features] * 3 + [1, 1]
    return np.repeat(np.arange(len(_SPANS)), sizes)


def _terms(evidence: Evidence, usual_signals: Array, never_rests: Array) -> Array:
    """What a step adds to each average. It counts for more where the fault would show more clearly than usual."""
    signal, match = evidence.joined()
    relative = match / evidence.unexplained(match)
    matched = relative.clip(-_LARGEST_MATCH, _LARGEST_MATCH) * np.minimum(signal / usual_signals, _LARGEST_WEIGHT)
    matched *= np.minimum(evidence.activity / _RESTING, 1)
    alone = np.log1p(relative[..., -evidence.features :] ** 2)
    sizes = np.log1p(evidence.push.match**2)
    size = sizes.mean(-1, keepdims=True)
    return np.concatenate([matched, alone, alone, sizes * evidence.repeats * never_rests, size, size], -1)


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit | None:
    """Each regime's network is measured on the runs that it predicts best."""
    if "bias_match" not in nominal[0].prediction or not (runs := [run for run in nominal if len(run.steps) > 1]):
        return None
    evidence = [Evidence.of(run.prediction) for run in runs]
    best = np.array([each.misfit()[1:].sum(0).argmin() for each in evidence])
    fits = {
        regime: _fit_regime([each for each, own in zip(evidence, best, strict=True) if own == regime], regime)
        for regime in np.unique(best)
    }
    # Measured on another regime's runs, a network would get scales so wide that it accepted anything.
    commonest = fits[np.bincount(best).argmax()]
    rows = [fits.get(regime, commonest) for regime in range(evidence[0].energy.shape[1])]
    return {name: np.stack([row[name] for row in rows]) for name in commonest} | {"groups": _groups(evidence[0])}


def _fit_regime(evidence: Sequence[Evidence], regime: int) -> Fit:
    from scipy.signal import lfilter

    signals = np.concatenate([each.joined().signal[1:, regime] for each in evidence])
    usual_signals = np.maximum(np.median(signals, axis=0), signals.mean(0) / _LARGEST_WEIGHT) + 1e-12
    never_rests = np.concatenate([each.repeats[1:, 0] for each in evidence]).mean(0) < _RARELY
    terms = [_terms(each, usual_signals, never_rests)[1:, regime] for each in evidence]
    means, spans = np.concatenate(terms).mean(0), np.array(list(_SPANS.values()))[_groups(evidence[0])]
    scales = _LEAST_DEVIATION / np.sqrt(2 * spans - 1)
    for span in np.unique(spans):
        own = spans == span
        averages = np.concatenate([lfilter([1 / span], [1, 1 / span - 1], (run - means)[:, own], 0) for run in terms])
        scales[own] = np.max([scales[own], averages.std(0), np.abs(averages).max(0) / _NOMINAL_PEAK], axis=0)
    return {"usual_signals": usual_signals, "never_rests": never_rests.astype(float), "means": means, "scales": scales}


class DynamicsScores:
    """The state holds, for each regime, the averages, the `Hypotheses`' memory and a slow sum of its misfit.

    The scores are those of the regime whose largest score is lowest: a step is strange only if it is so in all.
    """

    def __init__(self, spaces: Spaces, fit: Fit) -> None:
        groups, names = fit["groups"].astype(int), np.array(list(_SPANS))
        present, self._starts = np.unique(groups, return_index=True)
        self._usual_signals, self._means, self._scales = fit["usual_signals"], fit["means"], fit["scales"]
        self._rates, self._signed = 1 / np.array(list(_SPANS.values()))[groups], np.isin(names[groups], _SIGNED)
        self._spaces, self._never_rests, self._of_stuck = spaces, fit["never_rests"], names[groups] == "stuck"
        self._hypotheses = Hypotheses(spaces, *np.bincount(groups)[:3])
        self.specs = tuple(
            ScoreSpec(f"dynamics.{name}", side="prior", statistic=str(name), span=_SPANS[name])
            for name in names[present]
        )
        self.state_size = len(self._means) * (len(groups) + self._hypotheses.memory_size + 1)

    def _advance(self, state: Array, rows: Array, evidence: Evidence) -> tuple[Array, Array, Array]:
        """The next averages, the next memory with the misfit last, and the scores, each [batch, regimes, ...]."""
        averages, memory = np.split(state.reshape(len(state), len(self._means), -1), [len(self._rates)], axis=2)
        terms = (_terms(evidence, self._usual_signals, self._never_rests) - self._means) * (rows > 0)[:, None, None]
        averages = averages + self._rates * (terms - averages)
        standard = np.where(self._signed, np.abs(averages), np.maximum(averages, 0)) / self._scales
        misfit = _MISFIT_KEEP * memory[..., -1:] + (evidence.misfit() * (rows > 0)[:, None])[..., None]
        memory = np.concatenate([self._hypotheses.advance(memory[..., :-1], evidence), misfit], 2)
        return averages, memory, np.maximum.reduceat(standard, self._starts, 2)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        averages, memory, scores = self._advance(state, rows, Evidence.of(prediction))
        following = np.concatenate([averages, memory], 2, dtype=np.float32).reshape(state.shape)
        return following, scores[np.arange(len(scores)), scores.max(2).argmin(1)]

    def diagnose(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding | None:
        evidence, row, observed = Evidence.of(prediction), int(rows[0]), prediction["observed"][0]
        averages, memory, _ = (each[0] for each in self._advance(state, rows, evidence))
        # Under a fault the wrong regime may have the lower scores, but not the better fit over the last seconds.
        regime = memory[:, -1].argmin()
        stuck = (averages / self._scales)[regime, self._of_stuck] * evidence.repeats[0, 0]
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
