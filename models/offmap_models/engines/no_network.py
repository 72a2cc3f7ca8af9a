"""The engine of a model with no network. It only encodes the action, in NumPy."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Actions, Array
from offmap_models.scores.graph_io import GraphIO


class NoNetworkEngine:
    name = "none"

    def __init__(self, actions: Actions) -> None:
        self.layout = GraphIO(0, (), ("next_state", "scores", "action_code"), {})
        self._discrete = actions.kind == "discrete"
        low, high = np.array(actions.low, np.float32), np.array(actions.high, np.float32)
        self._centre, self._radius = (high + low) / 2, np.where(high > low, (high - low) / 2, np.float32(1))
        classes = actions.classes if self._discrete else []
        # Column j of the one-hot code is 1 where the action's `_dimensions[j]` equals `_values[j]`.
        self._dimensions = np.repeat(np.arange(len(classes)), classes)
        self._values = np.array([low[i] + k for i, count in enumerate(classes) for k in range(count)], np.float32)

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]:
        action = inputs["action"]
        if self._discrete:
            code = (action[:, self._dimensions] == self._values).astype(np.float32)
        else:
            code = (action - self._centre) / self._radius
        code[inputs["first"]] = 0
        results = {"next_state": code[:, :0], "scores": code[:, :0], "action_code": code}
        return [results[name] for name in outputs]
