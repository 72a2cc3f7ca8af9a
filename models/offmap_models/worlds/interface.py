"""The interface of a world model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from offmap.spaces import Spaces


@dataclass(frozen=True)
class Prediction:
    """A model's outputs for one step. Leave out any field that it lacks: the scores that need it are then null.

    The latents are log-probabilities, [batch, groups, classes]; `_0` marks the empty history, with a batch
    of 1 if it is the same for every agent. `expected` is the observation as predicted before it was seen, and
    `reconstructed` as decoded after seeing it, both in the observation's own layout and units. `scores` are
    further channels for the halting rule, [batch] each, where larger is stranger. `extras` are arrays for score
    sources to read, [batch, ...] each; the graph outputs them under their own names.
    """

    post: Tensor | None = None
    prior: Tensor | None = None
    post_0: Tensor | None = None
    prior_0: Tensor | None = None
    expected: Mapping[str, Tensor] = field(default_factory=dict)
    reconstructed: Mapping[str, Tensor] = field(default_factory=dict)
    scores: Mapping[str, Tensor] = field(default_factory=dict)
    extras: Mapping[str, Tensor] = field(default_factory=dict)


class WorldModel(nn.Module, ABC):
    """A deterministic step function over a batch of independent agents, each with one flat state."""

    spaces: Spaces
    h_size: int = 0
    """The length of the h_t that an agent may send in place of the model's own, or 0."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.spaces = spaces

    @abstractmethod
    def initial_state(self) -> Tensor:
        """One agent's state before row 0: float32, [state size]."""

    @abstractmethod
    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        """Take in x_t and the action a_{t-1} that led to it, and return the next state.

        Everything is float32 with a leading batch axis. Images are height x width x channels in 0..255,
        vectors are in the environment's units, and discrete keys and actions are one-hot. Continuous
        actions are scaled to -1..1. In row 0 the action is all zeros.
        """


@dataclass(frozen=True)
class Sequences:
    """Training data, [batch, time, ...], encoded as for `step`. Each sequence begins with `first` set."""

    observation: Mapping[str, Tensor]
    action: Tensor
    first: Tensor
    reward: Tensor
    terminal: Tensor


class TrainableWorldModel(WorldModel):
    """A world model that `offmap train` can fit."""

    @abstractmethod
    def fit_scales(self, observation: Mapping[str, Tensor]) -> None:
        """Set the input normalisation from a sample of rows, once, before training."""

    @abstractmethod
    def loss(self, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and some scalars to log. It must not branch on values: CUDA replays it as a graph."""
