"""For each joint or sensor, one score for each kind of fault. Errors are in units of their predicted size."""

from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.features import feature_keys, feature_names, feature_periods
from offmap_models.scores.joints import history as at
from offmap_models.scores.joints.commands import commands_of
from offmap_models.scores.joints.fitting import SETTLING_ROWS, fit, load_history, scale_inputs
from offmap_models.scores.joints.history import Inputs
from offmap_models.scores.source import Fit, Outputs, Traces

__all__ = ["fit", "load"]

STATISTICS = ("jump", "shake", "push", "drift", "offset", "lag", "stuck", "unanswered")
_SLOW, _NEED_A_COMMAND = ("drift", "offset"), ("lag", "unanswered")
_KINDS = {"push": "bias", "drift": "bias", "offset": "bias", "shake": "shaking"}
# Of the five averaged statistics, from shake to lag: the span, and a factor that brings nominal peaks near 3.
_SPANS, _FACTORS = (10, 2, 5, 5, 12), (4, 2, 2, 2, 4)
_LARGEST_SHAKE = 4
# Travel counts in twentieths of a feature's spread, and is forgotten over this many steps.
_TRAVEL_UNITS, _TRAVEL_SPAN = 20, 90
# A command goes unanswered while the reading moves less than this share of what was asked.
_ANSWER = 0.15
_QUIET, _SUDDEN = 1.5, 10
_FADING = 4
# While the averages settle, errors count for this little: only a reading that is many spreads off can halt.
_GROSS = 0.002
# A feature whose worst one-step errors exceed this share of its spread, such as a finger in contact, has outliers that
# few episodes cannot show. It gets a wider margin, so that they do not set every other feature's limit.
_ERRATIC, _MOST_LENIENCY = 0.04, 3

# What is remembered of each feature, besides its history: the averaged statistics; the travel that was asked while it
# was stuck or did not answer; its asked and its real move lately; its signed one-step error on average; where its
# command led; and for how many steps it has repeated, not answered, and departed.
_AVERAGES, _TRAVELS, _LEADS, _SIGNED, _FOLLOWED, _AGES = slice(0, 5), slice(5, 7), slice(7, 9), 9, 10, slice(11, 14)
_MEMORY = 14


class _Stepped(NamedTuple):
    """`expected` holds the predicted move at each horizon, [batch, horizons, features], and `errors` their errors."""

    state: Array
    scores: Array
    memory: Array
    inputs: Inputs
    expected: Array
    errors: Array


class JointScores:
    def __init__(self, spaces: Spaces, fitted: Fit) -> None:
        self._spaces, self._fit, self._history = spaces, fitted, load_history(spaces, fitted)
        self._names, self._keys = feature_names(spaces), feature_keys(spaces)
        self._follows, self._spread = fitted["command"] >= 0, fitted["spread"]
        # An angle with no command has no usual value to be compared with.
        self._has_level = self._follows | (feature_periods(spaces) == 0)
        self._gains = at.gains(spaces.rate, *_SPANS)[:, None]
        self._factors = np.array(_FACTORS, np.float32)[:, None]
        self._keep_lead, self._keep_travel = 1 - at.gains(spaces.rate, 3, _TRAVEL_SPAN)
        self._settling, self._short = SETTLING_ROWS * at.stretch(spaces.rate), at.SHORT * at.stretch(spaces.rate)
        erratic = np.clip(fitted["worst"][0] / self._spread / _ERRATIC, 1, _MOST_LENIENCY)
        # Steps and spikes in a sensor that follows no command average out in the slow statistics.
        leniency = {name: np.where(self._follows | (name not in _SLOW), erratic, 1) for name in STATISTICS}
        self._used = np.array([self._follows | (name not in _NEED_A_COMMAND) for name in STATISTICS])
        spans = dict(zip(STATISTICS[1:], (1 / self._gains.ravel()).tolist(), strict=False))
        self.specs = tuple(
            ScoreSpec(
                f"joints.{name}.{statistic}",
                key,
                name,
                statistic=statistic,
                span=spans.get(statistic, 1),
                leniency=float(lenient),
            )
            for statistic in STATISTICS
            for key, name, lenient in zip(self._keys, self._names, leniency[statistic], strict=True)
        )
        self.state_size = self._history.state_size + _MEMORY * len(self._names)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        stepped = self._step(state, steps, rows, prediction)
        return stepped.state, stepped.scores.reshape(len(rows), -1)

    def _predict(self, inputs: Inputs) -> tuple[Array, Array]:
        """The move and the size of its error, [batch, horizons, features]."""
        fitted = self._fit
        expected = np.einsum("bkf,hfk->bhf", inputs.own, fitted["own"]) + fitted["intercept"]
        expected += np.einsum("bhfk,hfk->bhf", inputs.shared[:, fitted["picks"]], fitted["shared"])
        moves = expected.copy()
        moves[:, 1:3] -= inputs.own[:, at.SHORT_AVERAGE :]
        growing = scale_inputs(inputs.speeds.swapaxes(0, 1)[:, :, None], inputs.unrest.T[..., None, None], moves)
        return expected, np.einsum("kbhf,hfk->bhf", growing, fitted["scale"])

    def _step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> _Stepped:
        commands, size = commands_of(self._spaces, steps, prediction), self._history.state_size
        history, inputs = self._history.step(
            state[:, :size], commands, prediction["observed"], prediction["previous"], rows
        )
        expected, sizes = self._predict(inputs)
        before, move = state[:, size:].reshape(len(rows), _MEMORY, -1), inputs.move
        errors = (move[:, None] - expected) / sizes
        errors[:, 0] = _without_jitter(move, expected[:, 0], sizes[:, 0])
        errors[:, 3] *= self._has_level

        # How far each feature should have moved in this step: by its command, or else by what the others did.
        surplus = expected[:, 1] - inputs.own[:, at.SHORT_AVERAGE]
        surplus = np.sign(surplus) * np.maximum(np.abs(surplus) - 2 * sizes[:, 1], 0) / self._short
        asked = np.where(self._follows, expected[:, 3] - before[:, _FOLLOWED], surplus)
        memory = np.empty_like(before)
        memory[:, _FOLLOWED] = expected[:, 3] - move
        memory[:, _LEADS] = self._keep_lead * (before[:, _LEADS] + np.stack([asked, move], 1))
        wanted, made = memory[:, _LEADS].swapaxes(0, 1)
        going_on = np.stack([move == 0, np.abs(made) < _ANSWER * np.abs(wanted), np.abs(errors[:, 2]) > _QUIET], 1)
        travel = np.abs(asked)[:, None].repeat(2, 1)
        # A reading that stops dead at speed is stuck even where no command says so.
        travel[:, 0] += inputs.speeds[:, at.RECENT_SPEED]
        memory[:, _TRAVELS] = (self._keep_travel * before[:, _TRAVELS] + travel) * going_on[:, :2]
        # The averages take a few steps to show a stop, which began when the move itself fell short.
        going_on[:, 1] |= np.abs(move) < _ANSWER * np.abs(asked)
        memory[:, _AGES] = (before[:, _AGES] + 1) * going_on
        jump, behind = np.abs(errors[:, :1]), -errors[:, 2] * np.tanh(wanted / (0.02 * self._spread))
        signals = np.concatenate([np.minimum(jump, _LARGEST_SHAKE), errors[:, 1:], behind[:, None]], 1)
        memory[:, _AVERAGES] = before[:, _AVERAGES] + self._gains * (signals - before[:, _AVERAGES])
        memory[:, _SIGNED] = before[:, _SIGNED] + self._gains[0] * (
            np.copysign(signals[:, 0], errors[:, 0]) - before[:, _SIGNED]
        )
        averages = memory[:, _AVERAGES] * self._factors
        averages[:, -1] = np.maximum(averages[:, -1], 0)
        scores = np.concatenate([jump, np.abs(averages), memory[:, _TRAVELS] * (_TRAVEL_UNITS / self._spread)], 1)
        # The averages' made-up start fades, and so does the allowance for it.
        scores *= self._used * np.minimum(rows / (_FADING * self._settling), 1, dtype=np.float32)[:, None, None]
        if (settling := rows < self._settling).any():
            scores[settling], memory[settling, :_FOLLOWED], memory[settling, _AGES] = 0, 0, 0
            scores[settling, 0] = _GROSS * np.abs(errors[settling]).max(1) * (rows[settling, None] > 0)
        following = np.concatenate([history, memory.reshape(len(rows), -1)], 1)
        return _Stepped(following, scores, memory, inputs, expected, errors)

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
        repeating, unanswered, departed = stepped.memory[0, _AGES, feature]
        statistic = "jump" if departed <= 1 and scores["jump"] > _SUDDEN else statistic
        stopped = abs(stepped.inputs.move[0, feature]) < _ANSWER * abs(stepped.expected[0, 0, feature])
        # Whichever score fired first, a joint that stands still against its command is best described as that.
        if statistic == "stuck" or (repeating >= max(2, unanswered) and scores["stuck"] > 1):
            statistic = "stuck"
        elif self._follows[feature] and (
            (unanswered >= 2 and scores["unanswered"] > 0.5) or (statistic == "jump" and stopped)
        ):
            statistic = "unanswered"
        longest = 3 if self._follows[feature] else 2
        horizon = {"jump": 0, "shake": 0, "push": 1, "drift": 2, "offset": 3}.get(statistic, longest)
        age = {"jump": 1, "shake": 1 / self._gains[0, 0], "stuck": repeating, "unanswered": unanswered}
        observed = float(prediction["observed"][0, feature])
        # Errors that are mostly of one sign are no shaking.
        one_sided = (
            statistic == "shake" and abs(stepped.memory[0, _SIGNED, feature]) > stepped.memory[0, 0, feature] / 2
        )
        return Finding(
            kind="bias" if one_sided else _KINDS.get(statistic, statistic),
            key=self._keys[feature],
            feature=self._names[feature],
            first_step=int(rows[0]) + 1 - max(1, round(float(age.get(statistic, departed)))),
            observed=observed,
            expected=observed + float(stepped.expected[0, horizon, feature] - stepped.inputs.move[0, feature]),
        )


def _without_jitter(move: Array, expected: Array, sizes: Array) -> Array:
    """The one-step errors, less what a late or early sample explains: then every moving joint is off by the same share
    of its move. Each joint's share is estimated from the others, so that its own fault cannot excuse it.
    """
    speed, error = expected / sizes, (move - expected) / sizes
    products, squares = speed * error, speed * speed
    share = (products.sum(1, keepdims=True) - products) / (squares.sum(1, keepdims=True) - squares + 4)
    excused = np.minimum(np.maximum(share, -1), 3) * speed
    left = (error - excused) / (1 + 0.15 * np.abs(excused))
    # Another joint's fault must not add to this one's error.
    return np.asarray(np.where(np.abs(left) < np.abs(error), left, error))


load = JointScores
