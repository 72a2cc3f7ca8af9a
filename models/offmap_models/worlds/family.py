"""What a family's file exports as `FAMILY`, and what training hands to it. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from offmap.spaces import Spaces, Steps

if TYPE_CHECKING:
    from pydantic import BaseModel

    from offmap_models.worlds.interface import TrainableWorldModel, WorldModel


@dataclass(frozen=True)
class Preset:
    """What one `--arch` name stands for. The fields after `config` are for gradient descent."""

    family: str
    config: dict[str, Any]
    batch: int = 1
    length: int = 1
    learning_rate: float = 0
    weight_decay: float = 1e-6
    soap: bool = False
    """Whether the optimiser is SOAP, not AdamW."""
    learns: bool = True
    """Whether the model is fitted to episodes. If not, all of them are free for the calibration."""


class Training(Protocol):
    """One training run, as a family's `fit` sees it. torch is already seeded."""

    spaces: Spaces
    preset: Preset
    seed: int
    device: str

    def episodes(self, spaces: Spaces | None = None) -> Iterator[Steps]:
        """Each training episode's steps, in `spaces` if given. Every call reads them again."""

    def descend(self, world: "TrainableWorldModel") -> int:
        """Runs or resumes gradient descent on `world.loss`, and returns the number of updates."""


@dataclass(frozen=True)
class Fitted:
    """`config` goes into `model.json`; None means the preset's."""

    world: "WorldModel | None"
    updates: int = 0
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Family:
    """`build` makes an untrained model from the spaces and a `config`, and `fit` makes a trained one.

    Loading a model runs `build` too, and then fills in the stored weights.
    A family with no network has no `build`, and one that is only imported has no `fit`.
    """

    config: "type[BaseModel]"
    presets: Mapping[str, Preset]
    build: "Callable[[Spaces, Any], WorldModel] | None"
    fit: Callable[[Training], Fitted] | None
