"""How far `kl` exceeds the paper's bound, as a score with a calibrated limit in place of the paper's 0."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.source import Fit, Outputs, Run

EXCESS = "kl_excess"


def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit:
    """The rule's limit is all that is learned. A stored fit needs an entry."""
    return {"used": np.ones(1)}


class Excess:
    specs, state_size = (ScoreSpec(EXCESS),), 0

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        return state, prediction[EXCESS]

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> None:
        """It is `general`, so no source is asked."""


def load(spaces: Spaces, fit: Fit) -> Excess:
    return Excess()
