"""The commands that it takes to do the usual thing, for those that no reading follows, such as a motor's throttle.

A controller hides a cut propeller or a heavier tool from the readings, even from the first step. Its commands shift.
"""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.regression import fit_line
from offmap_models.detection.accumulators import Accumulator
from offmap_models.scores.features import feature_periods, transitions, wrapped
from offmap_models.scores.joints.commands import drivers_in
from offmap_models.scores.joints.history import gains
from offmap_models.scores.predictor import Label, PredictorScores, Residuals
from offmap_models.scores.source import Fit, Outputs, Run

_SPAN, _FACTOR = 90, 10
_PENALTY = 0.01
# Of a command's spread.
_LEAST_ERROR = 0.1


def free_commands(spaces: Spaces, nominal: Sequence[Run]) -> Array:
    """Those that vary, and that no reading follows."""
    drivers = drivers_in(spaces, nominal)
    varies = np.ptp(np.concatenate([run.steps["action"][1:] for run in nominal]), axis=0) > 0
    return np.setdiff1d(np.flatnonzero(varies & ~drivers.copied), drivers.command)


def _motion(observed: Array, previous: Array, periods: Array) -> Array:
    return np.hstack([observed * (periods == 0), wrapped(observed - previous, periods)])


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit:
    with_actions = [run._replace(prediction={**run.prediction, "action": run.steps["action"]}) for run in nominal]
    observed, previous, commands = transitions(with_actions, ["observed", "previous", "action"])
    motion = _motion(observed, previous, feature_periods(spaces))
    line = fit_line(motion, commands, _PENALTY)
    errors = (commands - motion @ line[:-1] - line[-1]).std(0) + _LEAST_ERROR * commands.std(0)
    # A command that is not watched has no limit to its error.
    scales = np.where(np.isin(np.arange(len(errors)), free_commands(spaces, nominal)), errors, np.inf)
    return {"line": line, "scales": scales, "seen": np.array([motion.min(0), motion.max(0)])}


class Effort:
    name, state_size = "effort", 0

    def __init__(self, spaces: Spaces, fitted: Fit) -> None:
        self._fit, self._periods, actions = fitted, feature_periods(spaces), spaces.actions
        self.labels = [Label(None, name) for name in actions.names or map("action[{}]".format, range(actions.width))]
        self.accumulators = (Accumulator.averaging("effort", float(gains(spaces.rate, _SPAN)[0]), _FACTOR),)

    def predict(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Residuals:
        motion, line = _motion(prediction["observed"], prediction["previous"], self._periods), self._fit["line"]
        expected = motion.clip(*self._fit["seen"]) @ line[:-1] + line[-1]
        return Residuals(expected, steps["action"], np.broadcast_to(self._fit["scales"], expected.shape))


def load(spaces: Spaces, fit: Fit) -> PredictorScores:
    return PredictorScores(Effort(spaces, fit))
