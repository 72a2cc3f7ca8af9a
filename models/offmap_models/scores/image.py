"""Each image's worst patch, in units of that patch's own nominal error. It sees a faint change in a quiet place."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.scores.latent import graph_specs
from offmap_models.scores.source import Fit, Outputs, Run

PATCHES = "patches/"
_HIGH = 0.999
# Without a floor, the rare nominal episode that strays into an untouched corner would set the threshold.
_FLOOR, _GREY_LEVELS = 0.1, 0.01
_MOST_ERRORS = 10_000_000


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit | None:
    rows, scales = sum(len(run.steps) for run in nominal), {}
    for name, example in nominal[0].prediction.items():
        if name.startswith(PATCHES):
            stride = -(-rows * example.shape[1] // _MOST_ERRORS)
            errors = [run.prediction[name][index % stride :: stride] for index, run in enumerate(nominal)]
            scales[name.removeprefix(PATCHES)] = patch_scales(np.concatenate(errors))
    return scales or None


def patch_scales(errors: Array) -> Array:
    """Each patch's nominal high, from its errors, [rows, patches]."""
    highs = np.quantile(errors, _HIGH, axis=0)
    return np.asarray(highs + _FLOOR * highs.max() + _GREY_LEVELS)


class LocalErrors:
    state_size = 0

    def __init__(self, spaces: Spaces, fit: Fit) -> None:
        self._weights = {PATCHES + name: 1 / scales.astype(np.float32) for name, scales in fit.items()}
        self.specs = graph_specs((f"{name}_local" for name in fit), spaces.observations)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        worst = [np.maximum.reduce(prediction[name] * weights, axis=1) for name, weights in self._weights.items()]
        return state, np.array(worst).T

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> None:
        """Finding the place takes the model's pictures, which `diagnosis.place` asks for."""


load = LocalErrors
