"""A dynamics model's step as compiled code. ONNX Runtime spends several times as long on its 180 small operations.

`worlds.dynamics.model` says what is computed.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.common.compiled import floats
from offmap_models.engines.dynamics_step import advance, run_trunk, standardise, try_faults
from offmap_models.engines.no_network import NoNetworkEngine
from offmap_models.scores.graph_io import GraphIO, in_parts, observation_input, picture_output
from offmap_models.worlds.dynamics import config as shared
from offmap_models.worlds.dynamics.config import DynamicsConfig

# Of hidden units at a time, so that they stay in a core's cache.
_MOST_VALUES = 1 << 16


class DynamicsEngine:
    name = "compiled"

    def __init__(self, spaces: Spaces, config: DynamicsConfig, weights: Mapping[str, Array]) -> None:
        """Raises `KeyError` or `ValueError` if the weights do not fit, since compiled code checks no index."""
        keys = list(enumerate(spaces.observations.values()))
        vectors = {index: key.width for index, key in keys if key.kind == "vector"}
        self._vectors = [observation_input(index) for index in vectors]
        self._classes = {observation_input(index): np.arange(key.classes) for index, key in keys if key.classes}
        features, inputs, actions = sum(vectors.values()), sum(key.width for _, key in keys), spaces.actions.width
        if not features or len(vectors) + len(self._classes) < len(keys):
            raise ValueError("a dynamics model takes vectors and no images")
        units, regimes = config.units, config.regimes

        def stored(name: str, *shape: int) -> Array:
            if weights[name].shape != shape:
                raise ValueError(f"its config does not fit the shape of {name}")
            return floats(weights[name])

        def of_networks(name: str, *shape: int) -> Array:
            return floats([stored(f"networks.{regime}.{name}", *shape) for regime in range(regimes)])

        def layer(name: str, outputs: int, width: int) -> Array:
            """[regimes, outputs, inputs], with the bias as one more input."""
            parts = of_networks(f"{name}.weight", outputs, width), of_networks(f"{name}.bias", outputs)
            return floats(np.dstack(parts))

        self._scales = stored("centre", inputs), stored("deviation", inputs)
        hidden = [layer(f"hidden.{index}", units, units) for index in range(config.layers - 1)]
        first = floats(layer("first", units, inputs).swapaxes(1, 2))
        stacked = floats(hidden).reshape(-1, regimes, units, units + 1)
        self._trunk = first, floats(stacked.transpose(1, 0, 3, 2))
        self._heads = (
            layer("drift", features, units),
            layer("gains", features * actions, units).reshape(regimes, features, actions, -1),
            layer("spread", features, units + actions),
            layer("direct", features, inputs),
            of_networks("lagged.weight", features, actions),
        )
        self._usual, self._periods = stored("usual_change", features), stored("periods", features)
        self._measured, self._no_command = stored("measured", features), stored("no_command", len(spaces.actions.low))
        self._motors = actions + (actions > 1) if spaces.actions.kind == "continuous" else 0
        self._coder, self._sizes = NoNetworkEngine(spaces.actions), (regimes, features, inputs, units)
        places = pairwise(accumulate(vectors.values(), initial=0))
        self._priors = {picture_output("prior", i): slice(*place) for i, place in zip(vectors, places, strict=True)}
        self._part = max(1, _MOST_VALUES // (regimes * (1 + features) * units))
        self._faults = self._motors + shared.LONGEST_DELAY + 2 * features
        by_fault = (regimes, self._faults)
        extras: dict[str, tuple[int, ...]] = {"fault_signals": by_fault, "fault_matches": by_fault, "activity": (1,)}
        outputs = ("next_state", "scores", "action_code", *self._priors, *extras)
        self.layout = GraphIO(1 + inputs + (shared.LONGEST_DELAY + 1) * actions + regimes, (), outputs, {}, extras)

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        return in_parts(self._run, outputs, inputs, self._part)

    def _run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        (regimes, features, width, units), first = self._sizes, inputs["first"]
        code, batch = floats(self._coder.run(["action_code"], inputs)[0]), len(first)
        one_hot = [inputs[name][:, None] == classes for name, classes in self._classes.items()]
        observed = floats(np.concatenate([*(inputs[name] for name in self._vectors), *one_hot], 1))
        state, standard = inputs["state"].copy(), np.empty((batch, width), np.float32)
        changes, expected = np.empty((2, batch, features), np.float32)
        hidden = np.empty((batch, regimes, 1 + features, units), np.float32)
        signals, matches = np.empty((2, batch, regimes, self._faults), np.float32)
        activity = np.empty((batch, 1), np.float32)
        scales = *self._scales, self._usual, self._periods, shared.LARGEST_INPUT
        standardise(state, first, observed, *scales, standard, changes)
        run_trunk(standard, shared.TRIAL_BIAS, *self._trunk, hidden)
        given = self._usual, self._scales[1], self._measured, self._no_command, self._motors
        limits = shared.TRIAL_BIAS, shared.LEAST_LOG_SCALE, shared.LARGEST_ERROR
        try_faults(state, code, standard, changes, hidden, *self._heads, *given, *limits, signals, matches)
        weighing = self._usual, shared.DEGREES_OF_FREEDOM, shared.REGIME_KEEP
        advance(state, observed, code, changes, signals, matches, *weighing, expected, activity)
        results = {"next_state": state, "scores": code[:, :0], "action_code": code, "activity": activity}
        results |= {"fault_signals": signals, "fault_matches": matches}
        return [results[name] if name in results else expected[:, self._priors[name]] for name in outputs]
