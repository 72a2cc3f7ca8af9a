"""A predictor says what it expected and how sure it was. This makes it a source of scores, with its findings."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.detection.accumulators import Accumulator, Bank
from offmap_models.detection.spec import ANOTHER_DAY, ScoreSpec
from offmap_models.scores.source import Outputs, Traces


class Residuals(NamedTuple):
    """[batch, channels] each. `scale` is the size of a usual error."""

    expected: Array
    observed: Array
    scale: Array


class Label(NamedTuple):
    key: str | None
    feature: str


class Predictor(Protocol):
    name: str
    state_size: int

    @property
    def labels(self) -> Sequence[Label]: ...

    @property
    def accumulators(self) -> Sequence[Accumulator]:
        """Each is named after the kind of finding that it gives."""

    def predict(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Residuals:
        """For a batch of agents. It advances `state` in place, which is zero at row 0."""


class PredictorScores:
    """The state is the predictor's, and then the accumulators'."""

    # A channel that a fold leaves out may be watched in the end.
    unsettled = True

    def __init__(self, predictor: Predictor, margin: float = ANOTHER_DAY, floor: float = 0) -> None:
        self._predictor, self._bank = predictor, Bank(predictor.accumulators, len(predictor.labels))
        self.state_size = predictor.state_size + self._bank.memory_size
        self.specs = tuple(
            ScoreSpec(
                f"{predictor.name}.{feature}.{each.name}", key, feature, statistic=each.name, margin=margin, floor=floor
            )
            for each in predictor.accumulators
            for key, feature in predictor.labels
        )

    def _step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array, Residuals]:
        state, own = state.copy(), self._predictor.state_size
        residuals = self._predictor.predict(state[:, :own], steps, rows, prediction)
        errors = np.where(rows[:, None] > 0, (residuals.observed - residuals.expected) / residuals.scale, 0)
        scores = self._bank.step(state[:, own:], errors[:, None].astype(np.float32))
        return state, scores.reshape(len(rows), -1), residuals

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        return self._step(state, steps, rows, prediction)[:2]

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        number, channel = divmod(index, len(self._predictor.labels))
        accumulator, (key, feature) = self._predictor.accumulators[number], self._predictor.labels[channel]
        expected, observed, _ = (float(each[0, channel]) for each in self._step(state, steps, rows, prediction)[2])
        first_step = max(0, int(rows[0]) + 1 - round(1 / accumulator.gain))
        return Finding(
            kind=accumulator.name, key=key, feature=feature, first_step=first_step, observed=observed, expected=expected
        )


class PlottedScores(PredictorScores):
    """For a predictor whose channels are the vector keys' features."""

    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        expected, observed, scale = self._step(state, steps, rows, prediction)[2]
        return Traces(expected, np.full_like(expected, np.nan), np.abs(observed - expected) / scale)
