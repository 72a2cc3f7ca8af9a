"""For each joint or sensor, one score for each kind of fault. Errors are in units of their predicted size."""

from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.compiled import floats
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.features import feature_keys, feature_names, feature_periods
from offmap_models.scores.joints import history as at
from offmap_models.scores.joints import statistics
from offmap_models.scores.joints.commands import commands_of
from offmap_models.scores.joints.fitting import SETTLING_ROWS, fit, load_history
from offmap_models.scores.joints.history import Inputs
from offmap_models.scores.joints.statistics import AGES, ANSWER, MEMORY, SIGNED, STATISTICS
from offmap_models.scores.source import Fit, Outputs, Traces

__all__ = ["fit", "load"]

_SLOW = ("drift", "offset")
_KINDS = {"push": "bias", "drift": "bias", "offset": "bias", "shake": "shaking"}
_SUDDEN = 10
# A swinging sensor can repeat once by chance as it turns round, too seldom for a calibration to show it.
_ONE_REPEAT = 8.0
# A joint's zero may happen to stay put for the whole of a log, and wander later.
_WANDERING_ZERO = 5.0
# A feature whose worst one-step errors exceed this share of its spread, such as a finger in contact, has outliers that
# few episodes cannot show. It gets a wider margin, so that they do not set every other feature's limit.
_ERRATIC, _MOST_LENIENCY = 0.04, 3


class _Stepped(NamedTuple):
    """`expected` holds the predicted move at each horizon, [batch, horizons, features], and `errors` their errors."""

    state: Array
    scores: Array
    inputs: Inputs
    expected: Array
    errors: Array


class JointScores:
    def __init__(self, spaces: Spaces, fitted: Fit) -> None:
        self._spaces, self._history = spaces, load_history(spaces, fitted)
        self._names, self._keys = feature_names(spaces), feature_keys(spaces)
        self._follows, self._spread = fitted["command"] >= 0, fitted["spread"]
        # An angle with no command has no usual value to be compared with.
        self._has_level = (self._follows | (feature_periods(spaces) == 0)).astype(np.float32)
        own, shared, picks, scale = (fitted[name].swapaxes(1, 2) for name in ("own", "shared", "picks", "scale"))
        _check_sizes(fitted, len(self._names), len(self._history.signal_periods))
        picks = np.array(picks, np.int64, order="C")
        self._weights = floats(own), floats(shared), picks, floats(fitted["intercept"]), floats(scale)
        self._gains = at.gains(spaces.rate, *statistics.AVERAGED_SPANS, 3, statistics.TRAVEL_SPAN)
        stretch = at.stretch(spaces.rate)
        follows, spread = floats(self._follows), floats(self._spread)
        self._settings = follows, spread, self._gains, at.SHORT * stretch, SETTLING_ROWS * stretch
        erratic = np.clip(fitted["worst"][0] / self._spread / _ERRATIC, 1, _MOST_LENIENCY)
        # Steps and spikes in a sensor that follows no command average out in the slow statistics.
        leniency = {name: np.where(self._follows | (name not in _SLOW), erratic, 1) for name in STATISTICS}
        spans = dict(zip(STATISTICS[1:], (1 / self._gains[:5]).tolist(), strict=False))
        self.specs = tuple(
            ScoreSpec(
                f"joints.{name}.{statistic}",
                key,
                name,
                statistic=statistic,
                floor=_ONE_REPEAT if statistic == "stuck" and not follows else -np.inf,
                span=spans.get(statistic, 1),
                leniency=float(lenient),
                far_floor=_WANDERING_ZERO if statistic == "offset" else 0.0,
            )
            for statistic in STATISTICS
            for key, name, follows, lenient in zip(
                self._keys, self._names, self._follows, leniency[statistic], strict=True
            )
        )
        self.state_size = self._history.state_size + MEMORY * len(self._names)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        stepped = self._step(state, steps, rows, prediction)
        return stepped.state, stepped.scores.reshape(len(rows), -1)

    def _step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> _Stepped:
        state, commands = state.copy(), commands_of(self._spaces, steps, prediction)
        inputs = self._history.step(state, commands, prediction["observed"], prediction["previous"], rows)
        own, shared, speeds, unrest, move = inputs
        expected, sizes, errors = np.empty((3, len(rows), 4, len(self._names)), np.float32)
        scores = np.empty((len(rows), len(STATISTICS), len(self._names)), np.float32)
        statistics.predict(own, shared, speeds, unrest, at.SHORT_AVERAGE, *self._weights, expected, sizes)
        statistics.standardise(move, expected, sizes, self._has_level, errors)
        average, speed = own[:, at.SHORT_AVERAGE], speeds[:, at.RECENT_SPEED]
        statistics.advance(state, rows, move, average, speed, expected, sizes, errors, *self._settings, scores)
        return _Stepped(state, scores, inputs, expected, errors)

    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        stepped = self._step(state, steps, rows, prediction)
        previous = np.where(rows[:, None] > 0, prediction["previous"], np.nan)
        expected = previous + np.where(self._follows, stepped.expected[:, 3], stepped.expected[:, 2])
        commanded = np.where(self._follows, previous + stepped.inputs.own[:, 0], np.nan)
        return Traces(expected, commanded, np.abs(stepped.errors).max(1))

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        statistic, feature = STATISTICS[index // len(self._names)], index % len(self._names)
        stepped = self._step(state, steps, rows, prediction)
        scores = dict(zip(STATISTICS, stepped.scores[0, :, feature], strict=True))
        memory = stepped.state[0, self._history.state_size :].reshape(MEMORY, -1)[:, feature]
        repeating, unanswered, departed = memory[AGES:]
        statistic = "jump" if departed <= 1 and scores["jump"] > _SUDDEN else statistic
        stopped = abs(stepped.inputs.move[0, feature]) < ANSWER * abs(stepped.expected[0, 0, feature])
        # Whichever score fired first, a joint that stands still against its command is best described as that.
        if statistic == "stuck" or (repeating >= max(2, unanswered) and scores["stuck"] > 1):
            statistic = "stuck"
        elif self._follows[feature] and (
            (unanswered >= 2 and scores["unanswered"] > 0.5) or (statistic == "jump" and stopped)
        ):
            statistic = "unanswered"
        longest = 3 if self._follows[feature] else 2
        horizon = {"jump": 0, "shake": 0, "push": 1, "drift": 2, "offset": 3}.get(statistic, longest)
        age = {"jump": 1, "shake": 1 / self._gains[0], "stuck": repeating, "unanswered": unanswered}
        observed = float(prediction["observed"][0, feature])
        # Errors that are mostly of one sign are no shaking.
        one_sided = statistic == "shake" and abs(memory[SIGNED]) > memory[0] / 2
        return Finding(
            kind="bias" if one_sided else _KINDS.get(statistic, statistic),
            key=self._keys[feature],
            feature=self._names[feature],
            first_step=int(rows[0]) + 1 - max(1, round(float(age.get(statistic, departed)))),
            observed=observed,
            expected=observed + float(stepped.expected[0, horizon, feature] - stepped.inputs.move[0, feature]),
        )


def _check_sizes(fitted: Fit, features: int, signals: int) -> None:
    """Compiled code does not check its indices."""
    picked = fitted["picks"].shape[-1]
    inputs = {"own": at.OWN_INPUTS, "shared": picked, "picks": picked, "scale": at.SPEEDS + 5}
    shapes: dict[str, tuple[int, ...]] = {name: (4, features, count) for name, count in inputs.items()}
    shapes |= {"intercept": (4, features), "command": (features,), "spread": (features,)}
    limits = {"picks": (0, at.SHARED_INPUTS * signals), "command": (-1, signals - features)}
    wrong = [name for name, shape in shapes.items() if fitted[name].shape != shape]
    wrong += [
        name for name, (low, high) in limits.items() if not low <= fitted[name].min() <= fitted[name].max() < high
    ]
    if wrong:
        raise ValueError(f"the joints' {wrong[0]} have the wrong size")


load = JointScores
