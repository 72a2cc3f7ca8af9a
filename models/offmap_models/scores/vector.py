"""The model's errors in the vector keys, each feature's in units of its nominal error."""

from collections.abc import Sequence
from typing import Literal, cast

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.features import feature_periods, likeliest_feature, transitions, usual_size, wrapped
from offmap_models.scores.graph_io import SIDES
from offmap_models.scores.source import Fit, Outputs, Run, Traces


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit | None:
    if not (sides := [side for side in SIDES if side in nominal[0].prediction]):
        return None
    observed, previous, *decoded = transitions(nominal, ["observed", "previous", *sides])
    errors = (wrapped(expected - observed, feature_periods(spaces)) for expected in decoded)
    scales = {side: usual_size(error, observed, previous) for side, error in zip(sides, errors, strict=True)}
    return scales | {"repeat_rates": (observed == previous).mean(0)}


class VectorErrors:
    state_size = 0

    def __init__(self, spaces: Spaces, fit: Fit) -> None:
        self._spaces, self._periods, self._repeat_rates = spaces, feature_periods(spaces), fit.get("repeat_rates")
        self._scales = {side: fit[side] for side in SIDES if side in fit}
        self.specs = tuple(
            ScoreSpec(
                f"features.{side}_{statistic}",
                side=cast(Literal["prior", "post"], side),
                statistic=statistic,
                summed=True,
            )
            for side in self._scales
            for statistic in ("mean", "worst")
        )

    def _deviation(self, side: str, prediction: Outputs) -> Array:
        errors = wrapped(prediction[side] - prediction["observed"], self._periods)
        return np.asarray(np.abs(errors) / self._scales[side])

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        deviations = (self._deviation(side, prediction) for side in self._scales)
        return state, np.array([each for errors in deviations for each in (errors.mean(1), errors.max(1))]).T

    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        side = side if side in self._scales else next(iter(self._scales))
        return Traces(prediction[side], np.full_like(prediction[side], np.nan), self._deviation(side, prediction))

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        expected, _, deviation = self.trace(self.specs[index].side, state, steps, rows, prediction)
        return likeliest_feature(self._spaces, expected[0], deviation[0], self._repeat_rates, int(rows[0]), prediction)


load = VectorErrors
