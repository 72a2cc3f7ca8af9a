"""For each joint or sensor, one score for each kind of fault. Errors are in units of their predicted size."""

from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.compiled import floats
from offmap_models.detection.accumulators import Bank
from offmap_models.scores.features import feature_keys, feature_names, feature_periods, wrapped
from offmap_models.scores.joints import errors
from offmap_models.scores.joints.commands import commands_of
from offmap_models.scores.joints.fitting import LEAST_ERRORS, SETTLING_ROWS, drivers_of, fit, load_history
from offmap_models.scores.joints.history import (
    OWN_INPUTS,
    RECENT_SPEED,
    SHARED_INPUTS,
    SHORT,
    SHORT_AVERAGE,
    SPEEDS,
    Inputs,
    gains,
    stretch,
)
from offmap_models.scores.joints.statistics import specs_of, statistics_of
from offmap_models.scores.source import Fit, Outputs, Traces

__all__ = ["fit", "load"]

_DAY_SPAN = 60
_SUDDEN = 10
# While the averages settle, errors count for this little, so that only a reading that is many spreads off can halt.
# That allowance then fades over a few times as long.
_WHILE_SETTLING, _FADING = 0.002, 4


class _Stepped(NamedTuple):
    """`expected` holds the predicted move at each horizon, [batch, horizons, features], and `errors` their errors."""

    state: Array
    scores: Array
    inputs: Inputs
    expected: Array
    errors: Array


class JointScores:
    """The state is the history's, the accumulators', what their terms need, the average errors, and the servos'."""

    def __init__(self, spaces: Spaces, fitted: Fit) -> None:
        self._spaces, self._history, self._drivers = spaces, load_history(spaces, fitted), drivers_of(fitted)
        self._names, self._keys, self._periods = feature_names(spaces), feature_keys(spaces), feature_periods(spaces)
        self._follows, self._spread, count = fitted["command"] >= 0, floats(fitted["spread"]), len(self._names)
        _check_sizes(fitted, count, len(self._history.signal_periods))
        self._has_level = floats(fitted.get("has_level", self._follows | (self._periods == 0))).reshape(count)
        own, shared, picks, scale = (fitted[name].swapaxes(1, 2) for name in ("own", "shared", "picks", "scale"))
        picks, intercept = np.array(picks, np.int64, order="C"), floats(fitted["intercept"])
        self._weights = floats(own), floats(shared), picks, intercept, floats(scale), floats(fitted["of_strain"])

        rate, slower = spaces.rate, stretch(spaces.rate)
        noise = floats(np.maximum(4 * (scale[0, 0] - LEAST_ERRORS[0] * self._spread), 0.002 * self._spread))
        self._settling = SETTLING_ROWS * slower
        keep_lead, most_travel = float(1 - gains(rate, 3)[0]), float(fitted["most_travel"])
        self._settings = (
            floats(self._follows),
            self._spread,
            noise,
            keep_lead,
            SHORT * slower,
            self._settling,
            most_travel,
        )
        self._statistics = statistics_of(fitted)
        self._bank = Bank([each.accumulator(rate) for each in self._statistics], count)
        self._units = np.ones((len(self._statistics), count), np.float32)
        self._units[errors.STUCK : errors.SLOW_LAG] = (
            errors.TRAVEL_UNITS / self._spread * [np.ones(count), self._follows]
        )
        self._accumulated = slice(self._history.state_size, self._history.state_size + self._bank.memory_size)
        self._day_start = self._accumulated.stop + errors.MEMORY * count
        self._usual_error = float(fitted.get("usual_error", 0))
        self._day = floats(self._follows), float(gains(rate, _DAY_SPAN)[0]), self._usual_error
        self.state_size = self._day_start + count * bool(self._usual_error) + self._history.servo_state_size
        self.specs, self.unsettled = specs_of(spaces, fitted), "servo" in fitted

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        stepped = self._step(state, steps, rows, prediction)
        return stepped.state, stepped.scores.reshape(len(rows), -1)

    def _step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> _Stepped:
        state, commands = state.copy(), commands_of(self._spaces, steps, prediction)
        inputs = self._history.step(state, commands, prediction["observed"], prediction["previous"], rows)
        own, shared, speeds, unrest, move, strain, doubt = inputs
        expected, sizes, standard = np.empty((3, len(rows), 4, len(self._names)), np.float32)
        terms, trust = np.empty((len(rows), *self._units.shape), np.float32), np.empty_like(move)
        going_on = np.empty(terms.shape, bool)
        errors.predict(own, shared, speeds, unrest, strain, SHORT_AVERAGE, *self._weights, expected, sizes)
        errors.standardise(move, expected, sizes, doubt, self._spread, self._has_level, standard, trust)
        measured = move, own[:, SHORT_AVERAGE], speeds[:, RECENT_SPEED], expected, sizes, standard, trust
        errors.terms_of(state, self._accumulated.stop, rows, *measured, *self._settings, terms, going_on)
        allowed = np.where(rows < self._settling, _WHILE_SETTLING, np.minimum(rows / (_FADING * self._settling), 1))
        scores = self._bank.step(state[:, self._accumulated], terms, going_on) * self._units
        if self._usual_error:
            errors.excuse(state, self._day_start, rows, standard[:, 3], *self._day, scores)
        return _Stepped(state, scores * allowed.astype(np.float32)[:, None, None], inputs, expected, standard)

    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        return self._traces(self._step(state, steps, rows, prediction), steps, rows, prediction)

    def _traces(self, stepped: _Stepped, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        observed = np.where(rows[:, None] > 0, prediction["observed"], np.nan)
        moves = np.where(self._follows, stepped.expected[:, 3], stepped.expected[:, 2])
        sent = self._drivers.as_sent(commands_of(self._spaces, steps, prediction))
        commanded = np.where(self._follows, observed + wrapped(sent - observed, self._periods), np.nan)
        return Traces(observed + moves - stepped.inputs.move, commanded, np.abs(stepped.errors).max(1))

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        stepped, (number, f) = self._step(state, steps, rows, prediction), divmod(index, len(self._names))
        memory = stepped.state[0, self._accumulated.start + f :: len(self._names)]
        averages, ages = np.append(0, memory), memory[len(self._statistics) - 1 :]
        scores, statistic = stepped.scores[0, :, f], self._statistics[number]
        expected, commanded, _ = (float(each[0, f]) for each in self._traces(stepped, steps, rows, prediction))
        observed, kind, age = float(prediction["observed"][0, f]), statistic.finding, ages[errors.DEPARTED]
        move, wanted = abs(stepped.inputs.move[0, f]), abs(stepped.expected[0, 0, f])
        stopped = ages[errors.STILL] and (move < errors.ANSWER * wanted or scores[errors.UNANSWERED] > errors.ANSWER)
        # Whichever score fired first, a joint that stands still against its command is best described as that.
        if kind == "stuck" or (ages[errors.REPEATING] >= 2 and scores[errors.STUCK] > errors.ANSWER):
            kind, age = "stuck", ages[errors.REPEATING]
        elif self._follows[f] and (stopped or (kind == "jump" and move < wanted / 3)):
            kind, age, expected = "unanswered", ages[errors.STILL], commanded
        elif kind == "jump" or (age <= 1 and scores[errors.JUMP] > _SUDDEN):
            kind, age = "jump", 1
        elif kind == "unanswered":
            kind = "lag"
        elif kind == "shaking":
            # Errors that are mostly of one sign are no shaking.
            one_sided = abs(averages[errors.PUSH]) > averages[errors.SHAKE] / 2
            kind, age = "bias" if one_sided else kind, statistic.span * stretch(self._spaces.rate)
        elif kind == "bias" and averages[number] * (observed - expected) < 0:
            kind = "unexpected"
        first_step = max(0, int(rows[0]) + 1 - max(1, round(float(age))))
        return Finding(
            kind=kind,
            key=self._keys[f],
            feature=self._names[f],
            first_step=first_step,
            observed=observed,
            expected=expected,
        )


def _check_sizes(fitted: Fit, features: int, signals: int) -> None:
    """Compiled code does not check its indices."""
    picked = fitted["picks"].shape[-1]
    inputs = {"own": OWN_INPUTS, "shared": picked, "picks": picked, "scale": SPEEDS + 5}
    shapes: dict[str, tuple[int, ...]] = {name: (4, features, count) for name, count in inputs.items()}
    shapes |= {"intercept": (4, features), "of_strain": (4, features), "command": (features,), "spread": (features,)}
    limits = {"picks": (0, SHARED_INPUTS * signals), "command": (-1, signals - features)}
    wrong = [name for name, shape in shapes.items() if fitted[name].shape != shape]
    wrong += [
        name for name, (low, high) in limits.items() if not low <= fitted[name].min() <= fitted[name].max() < high
    ]
    if wrong:
        raise ValueError(f"the joints' {wrong[0]} have the wrong size")


load = JointScores
