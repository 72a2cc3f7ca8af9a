"""What a source of scores must offer.

A source is a module with `fit(spaces, nominal) -> Fit | None`, which gives None if its inputs are missing, and
`load(spaces, fit) -> ScoreSource`. Its scores' names must not depend on which episodes it was fitted on.
Where the logs' length or content decides, `training/choice.py` does, once and not for each fold.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.detection.spec import ScoreSpec

Fit: TypeAlias = dict[str, Array]
"""What a source has learned. It is stored in the calibration."""

Outputs: TypeAlias = Mapping[str, Array]
"""What the model makes of some steps, with one entry for each step.

`scores` and `action_code` are always there. With vector keys there are `observed` and `previous`, all their features
in this step and the one before, and `prior` and `post` if the model decodes them. Each image's patch errors are
under `patches/KEY.prior` and `patches/KEY.post`, and a model's extra arrays are under their own names.
With the KL bound there is `kl_excess`.
"""


class Run(NamedTuple):
    """Consecutive nominal steps. They may be mapped from disk, so read images a part at a time."""

    steps: Steps
    prediction: Outputs
    regime: int = 0
    episode: int = 0


class ScoreSource(Protocol):
    """One whose fit can differ from every fold's, as a search's can, also sets `unsettled = True`."""

    specs: tuple[ScoreSpec, ...]
    state_size: int

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        """For a batch of agents: the next states and the scores, [batch, specs]. The state is zero at row 0."""

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding | None:
        """Why the score `specs[index]` is high. The arguments are those of `step`, for a batch of one.

        The finding's `first_step` is a row number.
        """


@runtime_checkable
class Diagnosing(Protocol):
    def diagnose(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding | None:
        """The cause of a halt, if the source can tell it. It is asked first, whichever score fired."""


class Traces(NamedTuple):
    """[batch, features] each. `commanded` is NaN for a feature that no command drives."""

    expected: Array
    commanded: Array
    deviation: Array


@runtime_checkable
class Traceable(Protocol):
    def trace(self, side: str | None, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Traces:
        """What the source expected of the vector keys' features, for plotting."""
