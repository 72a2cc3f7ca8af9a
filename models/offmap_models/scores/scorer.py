"""The one scorer behind live monitoring, replay, calibration and the benchmarks."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.scores.graph_io import SIDES, Engine, observation_input, picture_output
from offmap_models.scores.vector import FeatureFit, features, predict_linear, vector_keys


class Scored(NamedTuple):
    """`predicted` holds the vector keys' features as the `prior`, `post` and `linear` predictions have them.

    `patches` holds the images' errors, as the layout's `patch_maps` name them.
    """

    states: Array
    scores: Array
    predicted: dict[str, Array]
    action_code: Array
    patches: Array | None


class Scorer:
    """Adds the scores that a calibration standardises to an engine's. A state is [the model's, the last features]."""

    def __init__(
        self,
        engine: Engine,
        spaces: Spaces,
        fit: FeatureFit | None = None,
        patch_scales: Mapping[str, list[float]] | None = None,
    ) -> None:
        self.engine = engine
        self._inputs = {observation_input(i): name for i, name in enumerate(spaces.observations)}
        self._index = {name: i for i, name in enumerate(spaces.observations)}
        self._keys = vector_keys(spaces)
        self._sides = [side for side in SIDES if self._keys and all(self._decodes(side, key) for key in self._keys)]
        self._outputs = ["next_state", "scores", "action_code"]
        self._outputs += [picture_output(side, self._index[key]) for side in self._sides for key in self._keys]
        maps = engine.layout.patch_maps
        self._outputs += ["patches"] if maps else []
        self.patch_scales = {name: np.array(patch_scales[name], np.float32) for name in maps} if patch_scales else {}
        self._patch_weights = 1 / np.concatenate([np.ones(0, np.float32), *self.patch_scales.values()])
        self._map_starts = np.cumsum([0, *maps.values()])[:-1]
        laws = [fit, *fit.others] if fit else []
        self._laws = [(np.array(law.linear), np.array(law.scales["linear"])) for law in laws]
        self.feature_scales = {side: np.array(scale) for side, scale in fit.scales.items()} if fit else {}
        self.repeat_rates = np.array(fit.repeat_rates) if fit and fit.repeat_rates else None
        self.model_state_size = engine.layout.state_size
        self.state_size = self.model_state_size + sum(spaces.observations[key].width for key in self._keys)
        self.names = (
            *engine.layout.score_names,
            *(f"{name}_local" for name in self.patch_scales),
            *(f"features.{side}_{statistic}" for side in self._sides for statistic in ("mean", "worst")),
            *(["features.linear_worst"] if fit else []),
        )

    def _decodes(self, side: str, key: str) -> bool:
        return picture_output(side, self._index[key]) in self.engine.layout.outputs

    def _feed(self, states: Array, steps: Steps, first: Array) -> dict[str, Array]:
        observation = steps["observation"]
        arrays = {"state": states[:, : self.model_state_size], "first": first, "action": steps["action"]}
        arrays |= {name: observation[key] for name, key in self._inputs.items()}
        if "h" in (steps.dtype.names or ()):
            arrays["h"] = steps["h"]
        # Fields of packed steps are strided, and need not be aligned.
        return {name: array.copy() for name, array in arrays.items()}

    def score(self, states: Array, steps: Steps, first: Array) -> Scored:
        state, scores, action, *decoded = self.engine.run(self._outputs, self._feed(states, steps, first))
        patches = decoded.pop() if len(self._map_starts) else None
        if self.patch_scales:
            local = np.maximum.reduceat(patches * self._patch_weights, self._map_starts, axis=1)
            scores = np.concatenate([scores, local], 1)
        if not self._keys:
            return Scored(state, scores, {}, action, patches)
        observed, count = features(steps, self._keys), len(self._keys)
        predicted = {
            side: np.concatenate(decoded[i * count : (i + 1) * count], 1) for i, side in enumerate(self._sides)
        }
        columns = []
        for side in self._sides:
            error = np.abs(predicted[side] - observed) / self.feature_scales.get(side, 1)
            columns += [error.mean(1), error.max(1)]
        if self._laws:
            previous = states[:, self.model_state_size : self.state_size]
            predicted["linear"], worst = self._best_law(previous, action, observed, first)
            columns.append(worst)
        following = np.concatenate([state, observed], 1)
        return Scored(following, np.column_stack([scores, *columns]), predicted, action, patches)

    def _best_law(self, previous: Array, action: Array, observed: Array, first: Array) -> tuple[Array, Array]:
        """For each step, the prediction of the linear law that fits it best, and its worst standardised error."""
        fits = []
        for weights, scale in self._laws:
            linear = np.where(first[:, None], observed, predict_linear(weights, previous, action))
            fits.append((linear, (np.abs(linear - observed) / scale).max(1)))
        best, least = fits[0]
        for linear, worst in fits[1:]:
            best, least = np.where((worst < least)[:, None], linear, best), np.minimum(worst, least)
        return best, least

    def pictures(self, states: Array, steps: Steps, first: Array) -> dict[str, dict[str, Array]]:
        """The decoded observation, by side (`prior` or `post`) and key."""
        wanted = [(side, key) for side in SIDES for key in self._index if self._decodes(side, key)]
        outputs = [picture_output(side, self._index[key]) for side, key in wanted]
        arrays = self.engine.run(outputs, self._feed(states, steps, first)) if outputs else []
        pictures: dict[str, dict[str, Array]] = {side: {} for side in SIDES}
        for (side, key), array in zip(wanted, arrays, strict=True):
            pictures[side][key] = array
        return pictures
